"""From each kind of answer that a teacher may give to checked probabilities."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from kdjax.errors import InputError
from kdjax.problem.classes import ClassName, class_names

Names = tuple[ClassName, ...] | None

_HALF_PRECISION_SLACK = 0.02
_MOST_SLACK = 0.25
_NEGATIVE_SLACK = 1e-4  # a float32 sum over many trees can pass 1, and leave 1 - p below 0
_SPREADSHEET_QUOTE = re.compile(r"^'(?=\s*[-+=@])")


def has_named_columns(table: object) -> bool:
    """Whether it is a DataFrame whose columns are more than pandas' default numbering."""
    if not isinstance(table, pd.DataFrame):
        return False
    return not table.columns.identical(pd.RangeIndex(table.shape[1]))


def names_by_column(own: Sequence[object], given: Sequence[ClassName]) -> tuple[ClassName, ...]:
    """Which of the `given` names belongs to each of a model's `own` classes.

    The model's own names are matched in any order. New names are taken in the model's order.

    >>> names_by_column(["no", "yes"], ["Yes", "No"]), names_by_column([0, 1], ["yes", "no"])
    (('No', 'Yes'), ('yes', 'no'))
    """
    if len(given) != len(own):
        raise InputError(f"classes= must have a name for each of {list(own)}.")
    try:
        return tuple(given[index] for index in np.argsort(_columns_of(given, own)))
    except ValueError as error:
        raise InputError(f"{error}.") from None


def _columns_of(given: Sequence[object], own: Sequence[object]) -> list[int]:
    """The column of each of the `given` names, among as many columns with their `own` names."""
    for spell in (str, _folded):
        have, want = list(map(spell, own)), list(map(spell, given))
        columns = {name: column for column, name in enumerate(have)}
        if len(columns) == len(have) and sorted(have) == sorted(want):
            return [columns[name] for name in want]
    in_place = {name for name, other in zip(want, have, strict=True) if name == other}
    # Numbers may be shifted, as from 0, 1, 2 to 1, 2, 3.
    if moved := [name for name in set(want) & set(have) - in_place if not _is_number(name)]:
        raise ValueError(
            f"classes={list(given)} renames the teacher's own classes {list(own)} in order, which "
            f"would give the name {min(moved)!r} to another class. List them in the teacher's order"
        )
    return list(range(len(own)))


def _folded(name: object) -> str:
    return str(name).strip().casefold()


def _is_number(name: str) -> bool:
    return name.lstrip("-").isdecimal()


def class_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Of the output of `kdjax predict`, the probabilities. Any other table is left whole."""
    leading = list(table.columns[:2])  # an id may come first
    if "prediction" not in leading:
        return table
    probs = table.iloc[:, leading.index("prediction") + 1 :]
    totals = probs.select_dtypes("number").sum(axis="columns")
    if probs.shape[1] < 2 or not np.allclose(totals, 1, atol=_NEGATIVE_SLACK):
        return table
    if pd.api.types.is_float_dtype(table["prediction"]) and table["prediction"].between(0, 1).all():
        return table  # a class of that name
    return probs.rename(columns=lambda name: _SPREADSHEET_QUOTE.sub("", str(name)))


def _probabilities(answer: object, classes: Names) -> np.ndarray:
    if any(len(row) < len(classes or ()) for row in _lists_scores(answer, classes) or ()):
        return _top_k(answer, classes)
    return _in_columns(answer, classes)


def _logits(answer: object, classes: Names) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return softmax(_in_columns(answer, classes), axis=-1)


def _top_k(answer: object, classes: Names) -> np.ndarray:
    probs = np.nan_to_num(_in_columns(answer, classes, partial=True), posinf=np.inf, neginf=-np.inf)
    unlisted = probs == 0
    left = np.maximum(1 - probs.sum(-1, keepdims=True), 0)
    probs = np.where(unlisted, left / np.maximum(unlisted.sum(-1, keepdims=True), 1), probs)
    return np.where(unlisted.all(-1, keepdims=True), np.nan, probs)


def _labels(answer: object, classes: Names) -> np.ndarray:
    if (scores := _lists_scores(answer, classes)) is not None:
        answer = [max(row, key=row.__getitem__, default=None) for row in scores]
    names = np.asarray(answer, dtype=object).reshape(-1)
    return _top_k([{} if pd.isna(name) else {name: 1} for name in names], classes)


def _in_columns(answer: object, classes: Names, *, partial: bool = False) -> np.ndarray:
    """The numbers in the order of `classes`. If `partial`, a class that a row omits is NaN."""
    answer = _lists_scores(answer, classes) or answer
    if isinstance(answer, list) and all(isinstance(row, Mapping) for row in answer):
        probs = _scatter(answer, classes)
        if not partial and any(0 < len(row) < len(set(classes or ())) for row in answer):
            raise ValueError("it lists only some classes. Give all, or pass outputs='top_k'")
        return probs
    if isinstance(answer, pd.DataFrame) and has_named_columns(answer):
        answer = table = class_columns(answer)
        if classes is not None and len(classes) == table.shape[1]:
            answer = table.iloc[:, _columns_of(classes, list(table.columns))]
    return np.asarray(answer, np.float64)


def _lists_scores(answer: object, classes: Names) -> list[dict[ClassName, float]] | None:
    """A Hugging Face pipeline's answer as a dict a row, or None if it is of another kind."""
    if isinstance(answer, Mapping):  # Some pipelines drop the list around a lone row.
        answer = [answer]
    if not isinstance(answer, list) or {"label", "labels"} & set(classes or ()):
        return None
    rows = []
    for row in answer:
        entries = [row] if isinstance(row, Mapping) else row
        match entries:
            case [{"labels": labels, "scores": scores}]:  # zero-shot classification
                rows.append(dict(zip(labels, scores, strict=True)))
            case [{"label": _, "score": _}, *_] | []:
                rows.append({entry.get("label"): entry.get("score") for entry in entries})
            case _:
                return None
    return rows if any(rows) else None


def _scatter(rows: list[Mapping[ClassName, float]], classes: Names) -> np.ndarray:
    if classes is None:
        raise ValueError("it names classes, so list them all with classes=")
    column = {spell(name): i for spell in (_folded, str) for i, name in enumerate(classes)}
    probs = np.full((len(rows), len(classes)), np.nan)
    for row, listed in zip(probs, rows, strict=True):
        for name, value in zip(class_names(listed), listed.values(), strict=True):
            if (index := column.get(str(name), column.get(_folded(name)))) is None:
                raise ValueError(f"{name!r} is not among its classes {list(classes[:10])}")
            row[index] = value
    return probs


def two_columns(answer: object, *, positive: int, logits: bool) -> np.ndarray:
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

    def refuse(bad: np.ndarray | np.bool, fault: str, remedy: str) -> None:
        if bad.any():
            first = bad.argmax()
            shown = [f"{value:.4g}" for value in probs[first, :8]]
            if probs.shape[1] > len(shown):
                shown.append("...")
            raise InputError(
                f"Teacher {teacher!r} gave {fault.format(total=total[first])} for row "
                f"{rows[first]}: [{', '.join(shown)}]. {remedy}",
                teacher=teacher,
                row=int(rows[first]),
            )

    unanswered = np.isnan(probs).all(1) & skip
    probs = np.where(unanswered[:, None] | ((probs < 0) & (probs > -_NEGATIVE_SLACK)), 0, probs)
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
