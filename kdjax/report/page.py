"""The report: one HTML file, with no script and nothing to fetch."""

from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources

import numpy as np
import pandas as pd

from kdjax.report import by_class, settings
from kdjax.report.record import Record

_HEAD = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<title>kdjax sweep</title>"
)
_RUNS_A_SETTING = 5
_MOST_ROWS, _MOST_COLUMNS = 200, 25
_MOST_CLASSES = 1000

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_PALE, _DEEP = np.array([247, 251, 255]), np.array([74, 152, 214])  # dark text reads on both
# A chart's size, and the edges of its plot.
_WIDTH, _HEIGHT = 480, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 456, 12, 236


class Html(str):
    """Finished markup. `tag` and `join` escape all other text."""


def render(record: Record) -> str:
    style = resources.files("kdjax.report").joinpath("style.css").read_text(encoding="utf-8")
    versions = ", ".join(f"{name} {number}" for name, number in settings.versions().items())
    sections = (_learning_curves, _grid, _accuracy_by_class, _trust_by_class)
    body = tag(
        "body",
        _summary(record),
        *(tag("section", section(record)) for section in sections),
        tag("footer", versions),
    )
    head = tag("head", Html(_HEAD), tag("style", Html(style)))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _summary(record: Record) -> Html:
    plan, diverged = record.plan, record.table["diverged"].sum()
    facts = {
        "Runs": f"{len(plan.runs):,}" + (f", of which {diverged:,} diverged" if diverged else ""),
        "Settings": f"{len(plan.settings):,}",
        "Classes": f"{len(plan.classes):,}",
        "Teachers": ", ".join(plan.teacher_names) or "none",
    }
    if record.best is None:
        facts["No student"] = str(record.fault)
    else:
        best = plan.runs[record.best]
        names = [*plan.point(best), *([] if best.split is None else ["split"]), "seed"]
        run = record.table.iloc[record.best]
        facts["Saved student"] = ", ".join(f"{name} = {run[name]}" for name in names)
        facts[f"Its {record.score}"] = f"{run[record.score]:.4f}"
    entries = (join([tag("dt", name), tag("dd", fact)]) for name, fact in facts.items())
    return tag("header", tag("h1", "kdjax sweep"), tag("dl", *entries))


def _learning_curves(record: Record) -> Html:
    setting = pd.Series([run.setting for run in record.plan.runs])
    sign = record.plan.options.metric.sign
    means = (sign * record.table[record.plan.options.metric.column]).groupby(setting).mean()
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


def _grid(record: Record) -> Html:
    """The grid as a shaded table: its longest axis across, and all the others down."""
    axes = record.axes
    # Splits get cells of their own, which leaves the spread within a cell to the seeds.
    if (splits := pd.Series([str(run.split) for run in record.plan.runs])).nunique() > 1:
        axes = axes.assign(split=splits)
    across = [axes.nunique().idxmax()] if len(axes.columns) else []
    down = axes.columns.drop(across)
    row, row_names = _places(axes[down])
    column, column_names = _places(axes[across])

    runs = record.table.assign(score=record.table[record.score].mask(record.table["diverged"]))
    cells = runs.groupby([row, column]).agg(
        mean=("score", "mean"), spread=("score", "std"), diverged=("diverged", "sum")
    )
    merit = cells["mean"] * (record.plan.options.metric.sign if record.validated else -1)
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
        return tag("td", "skipped", class_="blank")
    diverged = tag("small", f"{cell['diverged']} diverged") if cell["diverged"] else ""
    if np.isnan(cell["mean"]):
        return tag("td", diverged or "–", class_="blank")
    spread = "" if np.isnan(cell["spread"]) else tag("small", f"± {_number(cell['spread'])}")
    mean = _number(cell["mean"])
    return shaded(cell["share"], mean, spread, diverged, class_="best" if best else None)


def _number(value: float) -> str:
    return f"{value:.3f}" if abs(value) < 1e4 else f"{value:.2e}"


def _accuracy_by_class(record: Record) -> Html:
    row, plan = record.best or 0, record.plan
    run, columns, notes = record.plan.runs[row], [], []
    if record.best is not None and (run.validation or run.problem.labelled.any()):
        student = by_class.student_accuracy(record.outcomes[row].trained, run, plan)
        counted = "validation rows" if run.validation else "training rows"
        columns.append(student.set_axis([counted, "student"], axis="columns"))
        notes.append(
            "The student is scored on the validation rows, which also chose it."
            if run.validation
            else "The student is scored on the labelled training rows, which flatters it."
        )
    if plan.answers is not None and run.problem.labelled.any():
        if run.validation or not columns:
            columns.append(_labelled_rows(record))
        columns.append(by_class.teacher_accuracy(run, plan))
        notes.append(
            "Each teacher is scored on the labelled training rows that it answered. A dash marks "
            "a class that it does not know, or that has no such row."
        )
    elif plan.teacher_names and plan.answers is None:
        notes.append("The teachers were not asked.")
    content = _class_table(columns, record) if columns else tag("p", "There is nothing to score.")
    return join([tag("h2", "Accuracy by class"), tag("p", " ".join(notes)), content])


def _trust_by_class(record: Record) -> Html:
    from kdjax.methods.auto.report import Report  # scikit-learn is slow to import

    row, plan = record.best or 0, record.plan
    run, found, parts = record.plan.runs[row], record.outcomes[row].report, []
    if plan.answers is not None:
        parts.append(tag("h2", "Trust by class"))
        note = "The mean probability that a teacher gives a class, on "
        if isinstance(found, Report):
            inferred = found.trust.where(plan.answers.class_mask).T.reset_index(drop=True)
            parts += [
                tag("p", note + "rows believed to be of it."),
                _class_table([inferred], record),
            ]
        elif run.problem.labelled.any():
            columns = [_labelled_rows(record), by_class.probability_on_label(run, plan)]
            parts += [tag("p", note + "training rows labelled so."), _class_table(columns, record)]
        else:
            parts.append(tag("p", "This takes labelled training rows, or the method auto."))
    if isinstance(found, Report) and len(found.label_next):
        parts += [
            tag("h2", "Rows to label next"),
            tag("p", "In doubt and unlike one another, the most doubtful first. Counted from 0."),
            tag("div", ", ".join(map(str, found.label_next))),
        ]
    return join(parts)


def _labelled_rows(record: Record) -> pd.DataFrame:
    problem = record.plan.runs[record.best or 0].problem
    counts = np.bincount(problem.labels[problem.labelled], minlength=len(problem.classes))
    return pd.DataFrame({"training rows": counts})


def _class_table(columns: Sequence[pd.DataFrame], record: Record) -> Html:
    """Whole numbers are counts, and the other columns are shares, which are shaded."""
    frame, classes = pd.concat(columns, axis="columns"), record.plan.classes
    note = Html()
    if len(frame) > _MOST_CLASSES:
        scores = frame.select_dtypes("floating").mean(axis="columns").fillna(np.inf)
        frame = frame.loc[scores.nsmallest(_MOST_CLASSES).index]
        note = tag("p", f"Shown are the worst {len(frame):,} of {len(classes):,} classes.")
    head = [tag("th", "class", class_="name"), *(tag("th", name) for name in frame.columns)]
    rows = frame.itertuples(name=None)
    body = ([tag("th", classes[index]), *map(_class_cell, values)] for index, *values in rows)
    return join([note, table([head], body)])


def _class_cell(value: float) -> Html:
    if isinstance(value, int):
        return tag("td", f"{value:,}")
    return tag("td", "–", class_="blank") if np.isnan(value) else shaded(value, f"{value:.2f}")


def join(parts: Iterable[object]) -> Html:
    return Html("".join(part if isinstance(part, Html) else escape(str(part)) for part in parts))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """An element. Write `class_` for `class`; an attribute that is None is left out."""
    pairs = "".join(
        f' {key.rstrip("_")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{pairs}>{join(children)}</{name}>")


def table(head: Iterable[Iterable[Html]], body: Iterable[Iterable[Html]]) -> Html:
    """Rows of cells, in a box that scrolls."""
    parts = (
        tag(name, *(tag("tr", *cells) for cells in rows))
        for name, rows in (("thead", head), ("tbody", body))
    )
    return tag("div", tag("table", *parts), class_="scroll", tabindex=0)


def shaded(share: float, *children: object, **attributes: object) -> Html:
    """A cell that is the darker, the nearer `share` is to 1."""
    red, green, blue = np.round(_PALE + np.clip(share, 0, 1) * (_DEEP - _PALE)).astype(int)
    return tag("td", *children, style=f"background:#{red:02x}{green:02x}{blue:02x}", **attributes)
