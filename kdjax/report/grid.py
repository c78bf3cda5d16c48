"""The report's table of every setting's score."""

import numpy as np
import pandas as pd

from kdjax.report.markup import Html, join, shaded, table, tag
from kdjax.sweeping.record import Record

_MOST_ROWS, _MOST_COLUMNS = 200, 25
_FATES = ("diverged", "pruned")


def section(record: Record) -> Html:
    """The grid as a shaded table: its longest axis across, and all the others down."""
    axes = record.axes
    # Splits get cells of their own, which leaves the spread within a cell to the seeds.
    if record.splits.any():
        axes = axes.assign(split=[str(run.split) for run in record.plan.runs])
    across = [axes.nunique().idxmax()] if len(axes.columns) else []
    down = axes.columns.drop(across)
    row, row_names = _places(axes[down])
    column, column_names = _places(axes[across])

    runs = record.table.assign(score=record.table[record.score].mask(record.table["diverged"]))
    fates = {fate: (fate, "sum") for fate in _FATES if fate in record.fates}
    cells = runs.groupby([row, column]).agg(
        mean=("score", "mean"), spread=("score", "std"), **fates
    )
    merit = cells["mean"] * (record.sign if record.validated else -1)
    cells["share"] = ((merit - merit.min()) / (merit.max() - merit.min())).fillna(0.5)
    best = None if record.best is None else (row[record.best], column[record.best])
    if best is not None:
        merit.loc[best] = np.inf  # so that it is always shown
    rows, columns = _leading(merit, 0, _MOST_ROWS), _leading(merit, 1, _MOST_COLUMNS)

    found = cells.to_dict("index")
    head = [[tag("th", axis, class_="name") for axis in down]]
    if across:
        head[0] += [tag("th", *column_names[c]) for c in columns]
        corner = [tag("th") for _ in down]
        head.insert(0, [*corner, tag("th", *across, colspan=len(columns), class_="name")])
    else:
        head[0].append(tag("th", record.score))
    body = (
        [
            *(tag("th", name) for name in row_names[r]),
            *(_grid_cell(found.get((r, c)), best=(r, c) == best) for c in columns),
        ]
        for r in rows
    )
    note = f"{record.score}: the mean and standard deviation over seeds. "
    if record.validated:
        note += "Darker is better." + (" The saved student's cell is outlined." if best else "")
    else:
        note += "Darker is lower. Each setting has a loss of its own, so losses rank nothing."
    for kind, shown, names in (("rows", rows, row_names), ("columns", columns, column_names)):
        if len(shown) < len(names):
            note += f" Shown are the darkest {len(shown)} of {len(names):,} {kind}."
    return join([tag("h2", "Grid"), tag("p", note), table(head, body)])


def _places(axes: pd.DataFrame) -> tuple[np.ndarray, list[tuple[str, ...]]]:
    """Each run's place among the distinct combinations of `axes`, and those combinations."""
    places: dict[tuple[str, ...], int] = {}
    codes = [places.setdefault(tuple(values), len(places)) for values in axes.to_numpy()]
    return np.array(codes), list(places)


def _leading(merit: pd.Series, level: int, most: int) -> list[int]:
    """The rows (level 0) or columns (1) that hold the best cells, in the grid's order."""
    return sorted(merit.groupby(level=level).max().fillna(-np.inf).nlargest(most).index)


def _grid_cell(cell: dict[str, float] | None, *, best: bool) -> Html:
    if cell is None:
        return tag("td", "not run", class_="blank")
    ended = [tag("small", f"{cell[fate]} {fate}") for fate in _FATES if cell.get(fate)]
    if np.isnan(cell["mean"]):
        return tag("td", *ended or "–", class_="blank")
    spread = "" if np.isnan(cell["spread"]) else tag("small", f"± {_number(cell['spread'])}")
    mean = _number(cell["mean"])
    return shaded(cell["share"], mean, spread, *ended, class_="best" if best else None)


def _number(value: float) -> str:
    return f"{value:.3f}" if abs(value) < 1e4 else f"{value:.2e}"
