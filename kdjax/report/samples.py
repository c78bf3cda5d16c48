"""The report's plots of the score against each sampled setting."""

import numbers

import numpy as np
import pandas as pd

from kdjax.report.markup import COLOURS, GREY, Html, join, legend, scatter, tag
from kdjax.sweeping.record import Record

_MANY_VALUES = 8
_MOST_POINTS = 1000


def numeric_axes(record: Record) -> pd.DataFrame:
    """Each setting's numbers on the axes that vary, provided that one of them has many values."""
    axes = pd.DataFrame(record.points, dtype=object).map(_number)
    counts = axes.nunique()
    return axes.loc[:, (counts > 1) & (counts.max() >= _MANY_VALUES)]


def section(record: Record) -> Html:
    if (axes := numeric_axes(record)).empty:
        return Html()
    summary = record.summary(by_split=False)
    scores, methods = summary[f"{record.score}_mean"].to_numpy(), record.labels["method"]
    colours = {name: COLOURS[n % len(COLOURS)] for n, name in enumerate(methods.unique())}
    kinds = methods.to_numpy(object, copy=True)
    if "pruned" in record.fates:
        kinds[summary["pruned"] > 0], colours["pruned"] = "pruned", GREY

    order = record.ranking()
    shown = order[np.linspace(0, len(order) - 1, min(len(order), _MOST_POINTS)).round().astype(int)]
    best = None if record.best is None else record.settings[record.best]

    def plot(name: str) -> Html:
        points = np.c_[axes[name], scores]
        dots = [(colours[kinds[n]], points[n], n == best) for n in shown[::-1]]
        return scatter(dots, record.score, name)

    note = "A point a setting: its mean over seeds and splits."
    note += "" if best is None else " The saved student's is ringed."
    if missing := np.isnan(scores).sum():
        note += f" Left out are {missing:,} that diverged."
    if len(shown) < len(order):
        note += f" Shown are {len(shown):,} of {len(order):,}, evenly spaced by rank."
    key = legend({kind: colours[kind] for kind in dict.fromkeys(kinds)}.items())
    charts = tag("div", *map(plot, axes), class_="charts")
    return join([tag("h2", "Score by setting"), tag("p", note), key, charts])


def _number(value: object) -> float:
    return (
        float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else np.nan
    )
