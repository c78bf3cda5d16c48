"""Learning curves, as inline SVG."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from kdjax.report.markup import Html, join, tag
from kdjax.report.record import Record
from kdjax.training.metrics import METRICS

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_RUNS_A_SETTING = 5
_WIDTH, _HEIGHT = 480, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 456, 12, 236


def section(record: Record) -> Html:
    setting = pd.Series([run.setting for run in record.plan.runs])
    sign = METRICS[record.plan.options.metric].sign
    means = (sign * record.table[f"val_{record.plan.options.metric}"]).groupby(setting).mean()
    if record.best is not None:
        means[setting[record.best]] = np.inf
    shown = means.sort_values(ascending=False, kind="stable").index[: len(_COLOURS)]

    axes, lines, legend = record.axes, [], []
    for number, colour in zip(shown, _COLOURS, strict=False):
        rows = np.flatnonzero(setting == number)[:_RUNS_A_SETTING]
        lines += [(colour, pd.DataFrame(record.outcomes[row].history)) for row in rows]
        name = ", ".join(f"{axis} = {value}" for axis, value in axes.iloc[rows[0]].items())
        legend.append(tag("li", tag("span", style=f"background:{colour}"), name))

    note = "A line a run."
    if len(lines) < len(setting):
        which = "best" if record.validated else "first"
        note += f" Shown are {len(lines)} of {len(setting):,} runs"
        note += f", from the {which} {len(shown)} settings." if len(shown) < len(means) else "."
    charts = [_chart(lines, column) for column in dict.fromkeys(["train_loss", record.score])]
    return join(
        [
            tag("h2", "Learning curves"),
            tag("p", note),
            tag("div", *charts, class_="charts"),
            tag("ul", *legend, class_="legend") if len(means) > 1 else "",
        ]
    )


def _chart(lines: Sequence[tuple[str, pd.DataFrame]], column: str) -> Html:
    curves = [
        (colour, history.loc[finite, ["step", column]].to_numpy(float))
        for colour, history in lines
        if (finite := np.isfinite(history[column])).any()
    ]
    if not curves:
        return tag("p", f"No run has a finite {column}.")
    steps, values = np.concatenate([points for _, points in curves]).T
    across, up = _ticks(0, max(steps.max(), 5)), _ticks(values.min(), values.max())

    def place(step: float, value: float) -> tuple[float, float]:
        x = np.interp(step, across[[0, -1]], [_LEFT, _RIGHT])
        return round(x, 1), round(np.interp(value, up[[0, -1]], [_BOTTOM, _TOP]), 1)

    parts = [tag("text", "step", x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 6)]
    for step in across:
        parts.append(tag("text", f"{step:,.0f}", x=place(step, 0)[0], y=_BOTTOM + 18))
    for value in up:
        y = place(0, value)[1]
        parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y))
        parts.append(tag("text", f"{value:.5g}", x=_LEFT - 8, y=y, dy=4, class_="value"))
    for colour, points in reversed(curves):  # the best on top
        path = [place(*point) for point in points]
        parts.append(tag("polyline", points=" ".join(f"{x},{y}" for x, y in path), stroke=colour))
        # A run that reported only once has no line.
        parts.append(tag("circle", cx=path[-1][0], cy=path[-1][1], r=2.5, fill=colour))
    svg = tag("svg", tag("title", column), *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")
    return tag("figure", tag("figcaption", column), svg)


def _ticks(low: float, high: float) -> np.ndarray:
    """A few round numbers that enclose a range."""
    least = max(high - low, 1e-3 * abs(high), 1e-6) / 5
    gaps = 10 ** np.floor(np.log10(least)) * np.array([1, 2, 5, 10])
    gap = gaps[np.argmax(gaps >= least)]
    first = np.floor(low / gap)
    return gap * np.arange(first, max(np.ceil(high / gap), first + 1) + 1)
