"""The one door to the teachers: it batches, caches, checks and counts every question."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import rich.markup

from kdjax.errors import InputError
from kdjax.problem.classes import Classes, ClassName
from kdjax.problem.rows import RawRows, check_index, count_rows, index_of, select
from kdjax.progress import progress_bars
from kdjax.teachers.answers import Answers
from kdjax.teachers.cache import Cache
from kdjax.teachers.outputs import DECODERS, Names, normalised, two_columns
from kdjax.teachers.teacher import Teacher

MOST_ANSWERS = 2**32  # rows times all teachers' columns: 16 GiB of float32

_ROWS_ASKED_AGAIN = 8
_REPEAT_SLACK = 0.01  # half-precision kernels round differently at another batch size
_ROWS_A_LOOKUP = 1024
_ROWS_COMPARED = 64
_SAVED_SLACK = 1e-6

Teachers = Sequence[Teacher | Callable[[Any], Any]]


class Queries:
    """Puts rows to a sweep's teachers. It can be asked again, about other rows, at any time.

    Answers come as a list with each teacher's probabilities over its own columns, in which a row
    that it left unanswered is zeros. `classes` are the student's, which stand in for those of a
    teacher that names none.

    Attributes:
        teachers: Each under a name of its own.
        sent: How many rows each has been sent.
    """

    def __init__(self, teachers: Teachers | None, x: RawRows, *, progress: bool | None = None):
        """Refuses saved answers that are not those of the rows of `x`."""
        self.teachers, self._progress = _named(teachers), progress
        self.sent = dict.fromkeys(self.teachers, 0)
        for name, teacher in self.teachers.items():
            _check_saved(teacher, name, x)

    @property
    def taught(self) -> dict[str, tuple[ClassName, ...]]:
        """The classes that each teacher names."""
        return {name: teacher.classes or () for name, teacher in self.teachers.items()}

    def check_live(self, purpose: str) -> None:
        for name, teacher in self.teachers.items():
            if teacher.saved is not None:
                raise InputError(f"Teacher {name!r} is saved, so it cannot see {purpose}.")

    def ask(self, x: RawRows, rows: np.ndarray, classes: Classes) -> list[np.ndarray]:
        """Every teacher's answers about the rows `rows` of `x`."""
        columns = sum(len(own or classes.names) for own in self.taught.values())
        if len(rows) * columns > MOST_ANSWERS:
            raise InputError(
                f"The teachers' answers would be {len(rows):,} rows of {columns:,} numbers, "
                f"over the limit of {MOST_ANSWERS:,} in all. Use fewer rows or teachers."
            )
        answers, names = {}, classes.names or None
        # A fault in saved answers shows before any teacher has been paid to answer.
        for name in sorted(self.teachers, key=lambda name: self.teachers[name].saved is None):
            answers[name] = self._ask(name, names, x, rows, rows, first=True)
            names = names or tuple(range(answers[name].shape[1]))
        return [answers[name] for name in self.teachers]

    def ask_changed(self, x: RawRows, source_rows: np.ndarray, classes: Classes) -> Answers:
        """The answers about all of `x`, a batch that was made from the user's `source_rows`."""
        rows = np.arange(len(source_rows))
        answers = [self._ask(name, classes.names, x, rows, source_rows) for name in self.teachers]
        return self.align(answers, classes)

    def align(self, answers: Sequence[np.ndarray], classes: Classes) -> Answers:
        columns = [classes.indices(own or classes.names, "") for own in self.taught.values()]
        return Answers.align(answers, columns, len(classes.names))

    def change_since(
        self, earlier: Sequence[np.ndarray], x: RawRows, rows: np.ndarray, classes: Classes
    ) -> str:
        """Says where a teacher departs from the `earlier` answers about `rows`, if one does.

        Saved answers are compared whole. Questions may cost money, so a live teacher gets a few.
        """
        for before, (name, teacher) in zip(earlier, self.teachers.items(), strict=True):
            live = teacher.saved is None
            if live and not teacher.check_repeatable:
                continue
            count = min(len(rows), _ROWS_COMPARED) if live else len(rows)
            places = np.linspace(0, len(rows) - 1, count).round().astype(int)
            now = self._ask(name, classes.names or None, x, rows[places], rows[places])
            if now.shape != before[places].shape:
                return f"teacher {name!r} now has {now.shape[1]} classes"
            gaps = abs(now - before[places]).max(1)
            if live:
                gaps[~now.any(1) | ~before[places].any(1)] = 0
            if gaps.max() > (_REPEAT_SLACK if live else _SAVED_SLACK):
                row = rows[places[gaps.argmax()]]
                change = f"teacher {name!r} now answers row {row} differently"
                hint = "if it is meant to be random, set check_repeatable to false"
                return f"{change} ({hint})" if live else change
        return ""

    def _ask(
        self,
        name: str,
        classes: Names,
        x: RawRows,
        rows: np.ndarray,
        source_rows: np.ndarray,
        *,
        first: bool = False,
    ) -> np.ndarray:
        """One teacher's answers about `x[rows]`, which messages call `source_rows`.

        The `first` questions show a bar, and some are repeated as a check.
        """
        teacher = self.teachers[name]
        live, classes, cache = teacher.saved is None, teacher.classes or classes, None
        if teacher.cache is not None:
            # A stored row means something else once the columns are named or read differently.
            identity = [teacher.name, classes, teacher.outputs, teacher.positive_column]
            cache = Cache(teacher.cache, identity)
        places, answers = _recall(cache, x, rows) if cache else ([], [])

        left = np.delete(np.arange(len(rows)), np.concatenate(places) if places else [])
        batches = _batches(left, teacher.batch_size)
        with progress_bars(self._progress if first and live and batches else False) as bar:
            title = f"Asking {rich.markup.escape(name)}"
            task = bar.add_task(title, total=len(rows), completed=len(rows) - len(left))
            for place in batches:
                if classes is None and answers:
                    classes = tuple(range(answers[0].shape[1]))
                question = select(x, rows[place]) if live else rows[place]
                keys = cache.keys(question) if cache else []  # before the teacher can change it
                probs = self._call(name, classes, question, source_rows[place])
                if cache:
                    cache.put(keys, probs)
                if first and live and teacher.check_repeatable and place is batches[0]:
                    self._warn_unless_repeatable(name, classes, x, rows[place], probs)
                places.append(place)
                answers.append(probs)
                bar.advance(task, len(place))
        return np.concatenate(answers)[np.argsort(np.concatenate(places))]

    def _call(self, name: str, classes: Names, question: RawRows, rows: np.ndarray) -> np.ndarray:
        """One call. `rows` says where the rows of `question` stand in the data, for the errors."""
        teacher, place = self.teachers[name], f"rows {rows.min()} to {rows.max()}"
        if teacher.saved is None:
            self.sent[name] += len(rows)
        try:
            if teacher.preprocess is not None:
                question = teacher.preprocess(question)
            answer = teacher.predict(question)
        except Exception as error:
            error.add_note(f"Raised by teacher {name!r} on {place}.")
            raise
        try:
            probs = _decode(teacher, answer, classes, len(rows))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"Teacher {name!r} gave an unusable answer for {place}: {error}.", teacher=name
            ) from None
        return normalised(probs, rows, name, skip=teacher.skips_missing)

    def _warn_unless_repeatable(
        self, name: str, classes: Names, x: RawRows, rows: np.ndarray, probs: np.ndarray
    ) -> None:
        # Noise shows most where the teacher is least sure.
        answered = np.flatnonzero(probs.any(1))
        few = np.sort(answered[np.argsort(probs[answered].max(1))[:_ROWS_ASKED_AGAIN]])
        if not len(few):
            return
        classes = classes or tuple(range(probs.shape[1]))
        again = self._call(name, classes, select(x, rows[few]), rows[few])
        gaps = abs(again - probs[few]).max(1) * again.any(1)
        if gaps.max() > _REPEAT_SLACK:
            warnings.warn(
                f"Teacher {name!r} was asked twice about row {rows[few[gaps.argmax()]]}, and its "
                f"answers differ by {gaps.max():.2g}. Is it in training mode? If it is meant to be "
                "random, pass check_repeatable=False.",
                stacklevel=2,
            )


def _named(teachers: Teachers | None) -> dict[str, Teacher]:
    if callable(teachers) or isinstance(teachers, Teacher):
        teachers = [teachers]
    if not isinstance(teachers, list | tuple | None):
        raise InputError("teachers must be a list of kdjax.Teacher or callables.")
    named: dict[str, Teacher] = {}
    for number, teacher in enumerate(teachers or (), 1):
        teacher = teacher if isinstance(teacher, Teacher) else Teacher(teacher)
        name = teacher.name or f"teacher {number}"
        named[f"{name} ({number})" if name in named else name] = teacher
    return named


def _check_saved(teacher: Teacher, name: str, x: RawRows) -> None:
    if teacher.saved is None:
        return
    if len(teacher.saved) != count_rows(x):
        raise InputError(
            f"Teacher {name!r} has {len(teacher.saved)} saved rows, but the data has {len(x)}. "
            "It needs one for each, in the same order.",
            teacher=name,
        )
    check_index(index_of(teacher.saved), x, f"Teacher {name!r}", teacher=name)


def _decode(teacher: Teacher, answer: object, classes: Names, rows: int) -> np.ndarray:
    if teacher.positive_column is None:
        probs = DECODERS[teacher.outputs](answer, teacher.own_names or classes)
    else:
        probs = two_columns(
            answer, positive=teacher.positive_column, logits=teacher.outputs == "logits"
        )
    expected = (rows, len(classes) if classes else max((*probs.shape[1:2], 2)))
    if probs.shape != expected:
        remedy = "Return a column for each class, and name the columns with classes="
        if probs.shape in ((rows,), (rows, 1)):
            remedy += ". For one column of two classes, name its class with positive="
        raise ValueError(f"its shape is {probs.shape}, not {expected}. {remedy}")
    return probs


def _recall(
    cache: Cache, x: RawRows, rows: np.ndarray
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Blocks of the places in `rows` that the cache can answer, and of their answers."""
    places, answers = [], []
    for block in _batches(np.arange(len(rows)), _ROWS_A_LOOKUP):
        found = cache.get(cache.keys(select(x, rows[block])))
        if hits := [probs for probs in found if probs is not None]:
            places.append(block[[probs is not None for probs in found]])
            answers.append(np.stack(hits))
    return places, answers


def _batches(places: np.ndarray, size: int) -> list[np.ndarray]:
    return [places[start : start + size] for start in range(0, len(places), size)]
