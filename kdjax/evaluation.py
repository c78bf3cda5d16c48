"""Scores a student against labels and teachers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from kdjax.errors import InputError, warn
from kdjax.problem.classes import UNLABELLED, Classes, ClassName, as_labels, distinct, some
from kdjax.problem.dataset import Labels
from kdjax.problem.rows import RawRows, check_index, count_rows, index_of
from kdjax.problem.splits import Validation
from kdjax.teachers.queries import Queries, Teachers
from kdjax.training.metrics import METRICS, agreements

CONFIDENCE_BINS = 15
_BY_PICKS = ("accuracy", "balanced_accuracy", "macro_f1")


def evaluate(
    predict: Callable[[RawRows], np.ndarray],
    own: tuple[ClassName, ...],
    x: RawRows,
    y: Labels | None,
    teachers: Teachers,
) -> dict[str, Any]:
    """`Student.evaluate`, for a student that will `predict` logits over its `own` classes."""
    if not (rows := count_rows(x)):
        raise InputError("x has no rows.")
    names, queries = as_labels(y, rows), Queries(teachers, x)
    check_index(index_of(y), x, "y")
    if not (labelled := distinct(names)) and not queries.teachers:
        raise InputError("There is nothing to score the student by. Give labels or teachers.")
    taught = [name for known in queries.taught.values() for name in known]
    classes = Classes(taught, labelled, own)
    for teacher, known in queries.taught.items():
        if unknown := classes.unknown(known):
            raise InputError(
                f"Teacher {teacher!r} has the class {unknown[0]!r}, which is not among the "
                f"student's classes {list(own)}. Correct it."
            )

    logits = predict(x).astype(np.float64)
    scores = _by_labels(logits, names, own, classes.unknown(labelled)) if labelled else {}
    if queries.teachers:
        answers = queries.about(x, classes)
        agreed, answered = agreements(logits, answers)
        shares = agreed / np.where(answered, answered, np.nan)
        scores["agreement"] = float(agreed.sum() / (answered.sum() or np.nan))
        scores["teacher_agreement"] = dict(zip(queries.teachers, shares.tolist(), strict=True))
    return scores


def _by_labels(
    logits: np.ndarray, names: np.ndarray, own: Sequence[ClassName], unseen: Sequence[ClassName]
) -> dict[str, Any]:
    """The `unseen` classes follow the student's `own`, and it never picks them."""
    classes, rows = (*own, *unseen), np.arange(len(names))
    labels = Classes((), distinct(names), classes).encode(names, "y")
    known = np.where(labels < len(own), labels, UNLABELLED)
    if unseen:
        warn(
            f"The student has no class {some(unseen)}, only {some(own)}. So "
            f"{(labels != known).sum():,} of the rows count as wrong, and are left out of log_loss."
        )
    padded = np.pad(logits, [(0, 0), (0, len(unseen))], constant_values=np.finfo(np.float32).min)
    scores = {name: METRICS[name](padded[None], Validation(rows, labels))[0] for name in _BY_PICKS}
    scores["log_loss"] = METRICS["log_loss"](logits[None], Validation(rows, known))[0]
    scores["calibration_error"] = calibration_error(logits[labels >= 0], labels[labels >= 0])
    recall = mean_by_class(logits.argmax(1) == labels, labels, len(classes))
    numbers = {name: float(score) for name, score in scores.items()}
    return numbers | {"recall": dict(zip(classes, recall.tolist(), strict=True))}


def reliability(logits: np.ndarray, labels: np.ndarray) -> pd.DataFrame:
    """The `rows`, mean `confidence` and `accuracy` in each bin of confidence that has rows."""
    confidence, right = softmax(logits, axis=1).max(1), logits.argmax(1) == labels
    rows = pd.DataFrame({"confidence": confidence, "accuracy": right})
    bins = rows.groupby(np.ceil(confidence * CONFIDENCE_BINS))
    return bins.mean().assign(rows=bins.size())


def calibration_error(logits: np.ndarray, labels: np.ndarray) -> float:
    bins = reliability(logits, labels)
    return float(np.average(abs(bins["accuracy"] - bins["confidence"]), weights=bins["rows"]))


def mean_by_class(values: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """NaN for a class that has no row. Rows with no label are left out."""
    return pd.Series(values, dtype=float).groupby(labels).mean().reindex(range(classes)).to_numpy()
