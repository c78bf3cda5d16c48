"""Putting rows to a teacher: in batches, through its cache, with every answer checked."""

import warnings
from typing import Any

import numpy as np
import rich.markup

from kdjax.errors import InputError
from kdjax.problem.rows import check_index, index_of, select
from kdjax.progress import progress_bars
from kdjax.teachers.cache import Cache
from kdjax.teachers.outputs import DECODERS, Names, normalised, two_columns
from kdjax.teachers.teacher import Teacher

_ROWS_ASKED_AGAIN = 8
_REPEAT_SLACK = 0.01  # half-precision kernels round differently at another batch size
_ROWS_A_LOOKUP = 1024
_ROWS_COMPARED = 64
_SAVED_SLACK = 1e-6


def check_saved(teacher: Teacher, name: str, x: Any) -> None:
    """Refuses saved answers that are not those of the rows of `x`."""
    if teacher._saved is None:
        return
    if len(teacher._saved) != len(x):
        raise InputError(
            f"Teacher {name!r} has {len(teacher._saved)} saved rows, but the data has {len(x)}. "
            "It needs one for each, in the same order.",
            teacher=name,
        )
    check_index(index_of(teacher._saved), x, f"Teacher {name!r}", teacher=name)


def ask(
    teacher: Teacher, name: str, classes: Names, x: Any, rows: np.ndarray, progress: bool | None
) -> np.ndarray:
    """Checked probabilities for the rows `rows` of `x`. `classes` is None if unknown so far."""
    live = teacher._saved is None
    cache = None
    places: list[np.ndarray] = []
    answers: list[np.ndarray] = []
    if teacher._cache is not None:
        # A stored row means something else once the columns are named or read differently.
        identity = [teacher.name, classes, teacher._outputs, teacher._positive]
        cache = Cache(teacher._cache, identity)
        places, answers = _recall(cache, x, rows)

    left = np.delete(np.arange(len(rows)), np.concatenate(places) if places else [])
    batches = _batches(left, teacher._batch_size)
    with progress_bars(progress if live and batches else False) as bar:
        task = bar.add_task(
            f"Asking {rich.markup.escape(name)}", total=len(rows), completed=len(rows) - len(left)
        )
        for place in batches:
            if classes is None and answers:
                classes = tuple(range(answers[0].shape[1]))
            batch = rows[place]
            question = select(x, batch) if live else batch
            keys = cache.keys(question) if cache else []  # before the teacher can change the rows
            probs = ask_once(teacher, name, classes, question, batch)
            if cache:
                cache.put(keys, probs)
            if live and teacher._check_repeatable and place is batches[0]:
                _warn_unless_repeatable(teacher, name, classes, x, batch, probs)
            places.append(place)
            answers.append(probs)
            bar.advance(task, len(place))
    return np.concatenate(answers)[np.argsort(np.concatenate(places))]


def ask_once(
    teacher: Teacher, name: str, classes: Names, question: Any, rows: np.ndarray
) -> np.ndarray:
    """One call. `rows` says where the rows of `question` stand in the data, for the errors."""
    place = f"rows {rows.min()} to {rows.max()}"
    try:
        if teacher._preprocess is not None:
            question = teacher._preprocess(question)
        answer = teacher._predict(question)
    except Exception as error:
        error.add_note(f"Raised by teacher {name!r} on {place}.")
        raise
    try:
        if teacher._positive is None:
            probs = DECODERS[teacher._outputs](answer, teacher._own_names or classes)
        else:
            logits = teacher._outputs == "logits"
            probs = two_columns(answer, positive=teacher._positive, logits=logits)
        expected = (len(rows), len(classes) if classes else max((*probs.shape[1:2], 2)))
        if probs.shape != expected:
            one_column = probs.shape in ((len(rows),), (len(rows), 1))
            raise ValueError(
                f"its shape is {probs.shape}, not {expected}. Return a column for each class, "
                "and name the columns with classes="
                + ". For one column of two classes, name its class with positive="
                * one_column
            )
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Teacher {name!r} gave an unusable answer for {place}: {error}.", teacher=name
        ) from None
    return normalised(probs, rows, name, skip=teacher._skip)


def change_since(
    earlier: np.ndarray, teacher: Teacher, name: str, classes: Names, x: Any, rows: np.ndarray
) -> str:
    """Says where a teacher departs from its `earlier` answers about `rows`, if it does.

    Saved answers are compared whole. Questions may cost money, so a live teacher gets a few.
    """
    live = teacher._saved is None
    if live and not teacher._check_repeatable:
        return ""
    count = min(len(rows), _ROWS_COMPARED) if live else len(rows)
    places = np.linspace(0, len(rows) - 1, count).round().astype(int)
    now, earlier = ask(teacher, name, classes, x, rows[places], False), earlier[places]
    if now.shape != earlier.shape:
        return f"teacher {name!r} now has {now.shape[1]} classes"
    gaps = abs(now - earlier).max(1) * (now.any(1) & earlier.any(1) if live else 1)
    if gaps.max() <= (_REPEAT_SLACK if live else _SAVED_SLACK):
        return ""
    hint = " (if it is meant to be random, set check_repeatable to false)" * live
    return f"teacher {name!r} now answers row {rows[places[gaps.argmax()]]} differently{hint}"


def _recall(cache: Cache, x: Any, rows: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Blocks of the places in `rows` that the cache can answer, and of their answers."""
    places, answers = [], []
    for block in _batches(np.arange(len(rows)), _ROWS_A_LOOKUP):
        found = cache.get(cache.keys(select(x, rows[block])))
        if hits := [probs for probs in found if probs is not None]:
            places.append(block[[probs is not None for probs in found]])
            answers.append(np.stack(hits))
    return places, answers


def _warn_unless_repeatable(
    teacher: Teacher, name: str, classes: Names, x: Any, rows: np.ndarray, probs: np.ndarray
) -> None:
    # Noise shows most where the teacher is least sure.
    answered = np.flatnonzero(probs.any(1))
    few = np.sort(answered[np.argsort(probs[answered].max(1))[:_ROWS_ASKED_AGAIN]])
    if not len(few):
        return
    classes = classes or tuple(range(probs.shape[1]))
    again = ask_once(teacher, name, classes, select(x, rows[few]), rows[few])
    gaps = abs(again - probs[few]).max(1) * again.any(1)
    if gaps.max() > _REPEAT_SLACK:
        warnings.warn(
            f"Teacher {name!r} was asked twice about row {rows[few[gaps.argmax()]]}, and its "
            f"answers differ by {gaps.max():.2g}. Is it in training mode? If it is meant to be "
            "random, pass check_repeatable=False.",
            stacklevel=2,
        )


def _batches(places: np.ndarray, size: int) -> list[np.ndarray]:
    return [places[start : start + size] for start in range(0, len(places), size)]
