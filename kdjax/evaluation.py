"""Scores a student against labels and teachers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from kdjax.errors import InputError
from kdjax.problem.classes import Classes, ClassName, as_labels, distinct
from kdjax.problem.dataset import Labels
from kdjax.problem.rows import RawRows, check_index, count_rows, index_of
from kdjax.problem.splits import Validation
from kdjax.teachers.queries import Queries, Teachers
from kdjax.training.metrics import METRICS, agreements

CONFIDENCE_BINS = 15
_BY_LABELS = ("accuracy", "balanced_accuracy", "macro_f1", "log_loss")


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
    try:
        labels = classes.encode(names, "y")
        for teacher, known in queries.taught.items():
            classes.indices(known, f"Teacher {teacher!r}")
    except InputError as error:  # A trained student cannot take another class.
        raise InputError(str(error).replace(", or list it in classes=", "")) from None

    logits, scores = predict(x).astype(np.float64), dict[str, Any]()
    if labelled:
        held, shown = Validation(np.arange(rows), labels), labels >= 0
        scores |= {name: float(METRICS[name](logits[None], held)[0]) for name in _BY_LABELS}
        scores["calibration_error"] = calibration_error(logits[shown], labels[shown])
        recall = mean_by_class(logits.argmax(1) == labels, labels, len(own))
        scores["recall"] = dict(zip(own, recall.tolist(), strict=True))
    if queries.teachers:
        queries.repeats = 0
        answers = queries.align(queries.ask(x, np.arange(rows), classes), classes)
        agreed, answered = agreements(logits, answers)
        shares = agreed / np.where(answered, answered, np.nan)
        scores["agreement"] = float(agreed.sum() / (answered.sum() or np.nan))
        scores["teacher_agreement"] = dict(zip(queries.teachers, shares.tolist(), strict=True))
    return scores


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
