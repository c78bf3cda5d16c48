"""Accuracy and trust, as tables with a row a class."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from kdjax.report import by_class
from kdjax.report.markup import Html, join, shaded, table, tag
from kdjax.report.record import Record

_MOST_CLASSES = 1000


def accuracy(record: Record) -> Html:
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
    content = _table(columns, record) if columns else tag("p", "There is nothing to score.")
    return join([tag("h2", "Accuracy by class"), tag("p", " ".join(notes)), content])


def trust(record: Record) -> Html:
    from kdjax.methods.auto.report import Report  # scikit-learn is slow to import

    row, plan = record.best or 0, record.plan
    run, found, parts = record.plan.runs[row], record.outcomes[row].report, []
    if plan.answers is not None:
        parts.append(tag("h2", "Trust by class"))
        note = "The mean probability that a teacher gives a class, on "
        if isinstance(found, Report):
            inferred = found.trust.where(plan.answers.class_mask).T.reset_index(drop=True)
            parts += [tag("p", note + "rows believed to be of it."), _table([inferred], record)]
        elif run.problem.labelled.any():
            columns = [_labelled_rows(record), by_class.probability_on_label(run, plan)]
            parts += [tag("p", note + "training rows labelled so."), _table(columns, record)]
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


def _table(columns: Sequence[pd.DataFrame], record: Record) -> Html:
    """Whole numbers are counts, and the other columns are shares, which are shaded."""
    frame, classes = pd.concat(columns, axis="columns"), record.plan.classes
    note = Html()
    if len(frame) > _MOST_CLASSES:
        scores = frame.select_dtypes("floating").mean(axis="columns").fillna(np.inf)
        frame = frame.loc[scores.nsmallest(_MOST_CLASSES).index]
        note = tag("p", f"Shown are the worst {len(frame):,} of {len(classes):,} classes.")
    head = [tag("th", "class", class_="name"), *(tag("th", name) for name in frame.columns)]
    rows = frame.itertuples(name=None)
    body = ([tag("th", classes[index]), *map(_cell, values)] for index, *values in rows)
    return join([note, table([head], body)])


def _cell(value: float) -> Html:
    if isinstance(value, int):
        return tag("td", f"{value:,}")
    return tag("td", "–", class_="blank") if np.isnan(value) else shaded(value, f"{value:.2f}")
