"""From each kind of answer that a teacher may give to checked probabilities."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from kdjax.errors import InputError
from kdjax.problem.classes import ClassName, class_names

Names = tuple[ClassName, ...] | None

_HALF_PRECISION_SLACK = 0.02
_MOST_SLACK = 0.25


def has_named_columns(table: Any) -> bool:
    """Whether it is a DataFrame whose columns are more than pandas' default numbering."""
    if not isinstance(table, pd.DataFrame):
        return False
    return not table.columns.identical(pd.RangeIndex(table.shape[1]))


def _probabilities(answer: Any, classes: Names) -> np.ndarray:
    if classes is not None and has_named_columns(answer):
        have, want = list(map(str, answer.columns)), list(map(str, classes))
        if sorted(have) == sorted(want) and len(set(want)) == len(want):
            answer = answer.iloc[:, [have.index(name) for name in want]]
    return np.asarray(answer, np.float64)


def _logits(answer: Any, classes: Names) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return softmax(_probabilities(answer, classes), axis=-1)


def _top_k(answer: Any, classes: Names) -> np.ndarray:
    if isinstance(answer, list) and all(isinstance(row, Mapping) for row in answer):
        answer = _scatter(answer, classes)
    probs = np.nan_to_num(_probabilities(answer, classes), posinf=np.inf, neginf=-np.inf)
    unlisted = probs == 0
    left = np.maximum(1 - probs.sum(-1, keepdims=True), 0)
    probs = np.where(unlisted, left / np.maximum(unlisted.sum(-1, keepdims=True), 1), probs)
    return np.where(unlisted.all(-1, keepdims=True), np.nan, probs)


def _labels(answer: Any, classes: Names) -> np.ndarray:
    names = np.asarray(answer, dtype=object).reshape(-1)
    return _top_k([{} if pd.isna(name) else {name: 1} for name in names], classes)


def _scatter(rows: list[Mapping[Any, float]], classes: Names) -> np.ndarray:
    if classes is None:
        raise ValueError("it names classes, so list them all with classes=")
    column = {str(name): index for index, name in enumerate(classes)}
    probs = np.zeros((len(rows), len(classes)))
    for row, listed in zip(probs, rows, strict=True):
        for name, value in zip(class_names(listed), listed.values(), strict=True):
            if str(name) not in column:
                raise ValueError(f"{name!r} is not among its classes")
            row[column[str(name)]] = value
    return probs


def two_columns(answer: Any, *, positive: int, logits: bool) -> np.ndarray:
    """Both classes' probabilities, from one number a row for the class at `positive`."""
    column = np.asarray(answer, np.float64)
    if column.shape[1:] not in ((), (1,)):
        raise ValueError(f"with positive= it must be one column, but its shape is {column.shape}")
    column = column.reshape(-1)
    pair = (expit(-column), expit(column)) if logits else (1 - column, column)
    return np.stack(pair if positive else pair[::-1], axis=1)


DECODERS = {"probabilities": _probabilities, "logits": _logits, "top_k": _top_k, "labels": _labels}


def normalised(probs: np.ndarray, rows: np.ndarray, teacher: str, *, skip: bool) -> np.ndarray:
    """`probs`, checked and summing to 1. With `skip`, a row that is all NaN becomes zeros."""

    def refuse(bad: Any, fault: str, remedy: str) -> None:
        if bad.any():
            first = bad.argmax()
            shown = ", ".join(f"{value:.4g}" for value in probs[first, :8])
            raise InputError(
                f"Teacher {teacher!r} gave {fault.format(total=total[first])} for row "
                f"{rows[first]}: [{shown}{', ...' * (probs.shape[1] > 8)}]. {remedy}",
                teacher=teacher,
                row=int(rows[first]),
            )

    unanswered = np.isnan(probs).all(1) & skip
    probs = np.where(unanswered[:, None], 0, probs)
    with np.errstate(invalid="ignore"):
        total = probs.sum(1)
    logits = "If these are logits, apply a softmax first, or pass outputs='logits'."
    refuse(np.isnan(probs).any(1), "NaN", "Only a row of all NaN, with missing='skip', may pass.")
    refuse((probs < 0).any(1), "a negative probability", logits)
    refuse(np.isinf(total), "an infinite value", logits)
    off = ~unanswered & (abs(total - 1) > _HALF_PRECISION_SLACK)
    off[off] = abs(total[off] - 1) > _rounding_slack(probs[off])
    refuse(off, "probabilities that sum to {total:.4g}, not 1,", logits)
    return (probs / np.where(unanswered, 1, total)[:, None]).astype(np.float32)


def _rounding_slack(probs: np.ndarray) -> np.ndarray:
    """How far from 1 each row may sum, given the decimal places that it was rounded to."""
    slack = np.zeros(len(probs))
    for places in (4, 3, 2):
        rounded = (abs(probs - probs.round(places)) < 1e-7).all(1)
        slack[rounded] = probs.shape[1] * 0.5 * 10.0**-places + 1e-6
    return np.minimum(slack, _MOST_SLACK)
