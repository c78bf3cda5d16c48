"""The one door to the teachers: it batches, caches, checks and counts every question."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import rich.markup

from kdjax.checkpoint.ledger import Ledger
from kdjax.errors import InputError, warn
from kdjax.problem.classes import Classes, ClassName
from kdjax.problem.rows import RawRows, check_index, count_rows, index_of, select
from kdjax.progress import progress_bars
from kdjax.teachers import calls
from kdjax.teachers.answers import Answers
from kdjax.teachers.cache import Cache
from kdjax.teachers.outputs import DECODERS, Names, normalised, two_columns
from kdjax.teachers.teacher import Teacher

MOST_ANSWERS = 2**32  # rows times all teachers' columns: 16 GiB of float32
ROWS_ASKED_AGAIN = 8

_REPEAT_SLACK = 0.01  # half-precision kernels round differently at another batch size
_ROWS_A_LOOKUP = 1024
_ROWS_COMPARED = 64
_SAVED_SLACK = 1e-6

Teachers = Sequence[Teacher | Callable[[Any], Any]]
#: Some places among the rows of a question, and one teacher's answers there.
Block = tuple[np.ndarray, np.ndarray]


class Queries:
    """Puts rows to a sweep's teachers. It can be asked again, about other rows, at any time.

    Answers come as a list with each teacher's probabilities over its own columns, in which a row
    that it left unanswered is zeros. `classes` are the student's, which stand in for those of a
    teacher that names none.

    Attributes:
        teachers: Each under a name of its own.
        sent: How many rows each has been sent, in calls that failed too.
        cap: The most that `sent` may reach. Rows beyond it go unanswered.
        unasked: How many rows each has left unanswered for that reason.
        repeats: How many rows each is asked about twice, as a check.
        ledger: Where the counts, and the answers to a question with a `part`, outlive a kill.
    """

    def __init__(self, teachers: Teachers | None, x: RawRows, *, progress: bool | None = None):
        """Refuses saved answers that are not those of the rows of `x`."""
        self.teachers, self.progress = _named(teachers), progress
        self.sent, self.unasked = dict.fromkeys(self.teachers, 0), dict.fromkeys(self.teachers, 0)
        self.cap: int | None = None
        self.ledger: Ledger | None = None
        self.repeats, self._lock = ROWS_ASKED_AGAIN, threading.Lock()
        self._numbered: Names = None  # the columns of the first answer, for want of names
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

    def check_size(self, rows: int, classes: Classes) -> None:
        columns = sum(len(own or classes.names) for own in self.taught.values())
        if rows * columns > MOST_ANSWERS:
            raise InputError(
                f"The teachers' answers would be {rows:,} rows of {columns:,} numbers, "
                f"over the limit of {MOST_ANSWERS:,} in all. Use fewer rows or teachers."
            )

    @contextlib.contextmanager
    def recording(self, ledger: Ledger | None) -> Iterator[None]:
        """Carries on from the counts in `ledger`, and writes to it inside the block."""
        if ledger:
            self.sent = {name: ledger.sent(number) for number, name in enumerate(self.teachers)}
        self.ledger = ledger
        try:
            yield
        finally:
            self.ledger = None

    def ask(
        self, x: RawRows, rows: np.ndarray, classes: Classes, part: str | None = None
    ) -> list[np.ndarray]:
        """Every teacher's answers about the rows `rows` of `x`. `part` names them in the ledger."""
        self.check_size(len(rows), classes)
        answers, names = {}, classes.names or None
        # A fault in saved answers shows before any teacher has been paid to answer.
        for name in sorted(self.teachers, key=lambda name: self.teachers[name].saved is None):
            answers[name] = self._ask(name, names, x, rows, rows, first=True, part=part)
            names = names or self._numbered
        return [answers[name] for name in self.teachers]

    def recall(self, x: RawRows, rows: np.ndarray, classes: Classes) -> list[np.ndarray]:
        """As `ask`, which has been called, but only the teachers' caches answer."""
        answers, names = [], classes.names or None
        for teacher in self.teachers.values():
            cache = _cache_of(teacher, names)
            found = _recall(cache, x, rows, np.arange(len(rows))) if cache else ()
            answers.append(_joined(found, len(rows), teacher.classes or names or self._numbered))
            names = names or self._numbered
        return answers

    def about(self, x: RawRows, classes: Classes) -> Answers:
        """The answers about every row of `x`. No row is asked about twice as a check."""
        self.repeats = 0
        return self.align(self.ask(x, np.arange(count_rows(x)), classes), classes)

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
        part: str | None = None,
    ) -> np.ndarray:
        """One teacher's answers about `x[rows]`, which messages call `source_rows`.

        The `first` questions show a bar, and some are repeated as a check.
        """
        teacher, number = self.teachers[name], list(self.teachers).index(name)
        live, cache = teacher.saved is None, _cache_of(teacher, classes)
        classes, ledger, found = teacher.classes or classes, self.ledger, list[Block]()

        def add(places: np.ndarray, probs: np.ndarray, *, new: bool = True) -> None:
            if ledger and part and new:
                ledger.keep(number, part, places, probs)
            self._numbered = self._numbered or tuple(range(probs.shape[1]))
            found.append((places, probs))

        def answer(places: np.ndarray, question: RawRows, stop: threading.Event) -> None:
            probs = self._call(name, classes or self._numbered, question, source_rows[places], stop)
            if probs is not None:
                add(places[: len(probs)], probs)
                if cache:
                    cache.put(cache.keys(question)[: len(probs)], probs)
                bar.advance(task, len(probs))

        for block in ledger.answers(number, part) if ledger and part else ():
            add(*block, new=False)
        for block in _recall(cache, x, rows, _left(found, len(rows))) if cache else ():
            add(*block)
        left, known = _left(found, len(rows)), len(found)
        jobs = (
            functools.partial(answer, places, select(x, rows[places]) if live else rows[places])
            for places in _batches(left, teacher.batch_size)
            if self._room(name)
        )
        with progress_bars(self.progress if first and live and len(left) else False) as bar:
            title = f"Asking {rich.markup.escape(name)}"
            task = bar.add_task(title, total=len(rows), completed=len(rows) - len(left))
            if first and not (self.cap and self.sent[name] and self._numbered):
                # The first call goes alone, so that a fault shows before many are paid for.
                calls.run(itertools.islice(jobs, 1), concurrency=1)
                if live and teacher.check_repeatable and found[known:]:
                    places, probs = found[known]
                    self._warn_unless_repeatable(name, classes, x, rows[places], probs)
            calls.run(jobs, teacher.concurrency)
        self.unasked[name] += len(_left(found, len(rows)))
        return _joined(found, len(rows), classes or self._numbered)

    def _room(self, name: str) -> float:
        return math.inf if self.cap is None else self.cap - self.sent[name]

    def _charge(self, name: str, rows: int) -> int:
        """Counts up to `rows` as sent, before they are. It returns how many the cap allows."""
        with self._lock:
            allowed = int(min(rows, self._room(name)))
            if allowed and self.teachers[name].saved is None:
                if self.ledger:
                    self.ledger.charge(list(self.teachers).index(name), allowed)
                self.sent[name] += allowed
            return allowed

    def _call(
        self,
        name: str,
        classes: Names,
        question: RawRows,
        rows: np.ndarray,
        stop: threading.Event,
    ) -> np.ndarray | None:
        """One call, and its retries. `rows` says where `question` stands in the data, for errors.

        The cap may leave only the first rows answered, or none.
        """
        teacher, place = self.teachers[name], f"rows {rows.min()} to {rows.max()}"
        try:
            answer, count = calls.call(teacher, question, lambda n: self._charge(name, n), stop)
        except Exception as error:
            error.add_note(f"Raised by teacher {name!r} on {place}.")
            raise
        if not count:
            return None
        try:
            probs = _decode(teacher, answer, classes, count)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"Teacher {name!r} gave an unusable answer for {place}: {error}.", teacher=name
            ) from None
        return normalised(probs, rows[:count], name, skip=teacher.skips_missing)

    def _warn_unless_repeatable(
        self, name: str, classes: Names, x: RawRows, rows: np.ndarray, probs: np.ndarray
    ) -> None:
        # Noise shows most where the teacher is least sure.
        answered = np.flatnonzero(probs.any(1))
        few = np.sort(answered[np.argsort(probs[answered].max(1))[: self.repeats]])
        if not len(few):
            return
        classes = classes or tuple(range(probs.shape[1]))
        again = self._call(name, classes, select(x, rows[few]), rows[few], threading.Event())
        if again is None:
            return
        gaps = abs(again - probs[few[: len(again)]]).max(1) * again.any(1)
        if gaps.max() > _REPEAT_SLACK:
            warn(
                f"Teacher {name!r} was asked twice about row {rows[few[gaps.argmax()]]}, and its "
                f"answers differ by {gaps.max():.2g}. Is it in training mode? If it is meant to be "
                "random, pass check_repeatable=False."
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


def _cache_of(teacher: Teacher, classes: Names) -> Cache | None:
    # A stored row means something else once the columns are named or read differently.
    identity = [teacher.name, teacher.classes or classes, teacher.outputs, teacher.positive_column]
    return None if teacher.cache is None else Cache(teacher.cache, identity)


def _recall(cache: Cache, x: RawRows, rows: np.ndarray, places: np.ndarray) -> Iterator[Block]:
    """Blocks of the `places` in `rows` that the cache can answer, with their answers."""
    for block in _batches(places, _ROWS_A_LOOKUP):
        found = cache.get(cache.keys(select(x, rows[block])))
        if hits := [probs for probs in found if probs is not None]:
            yield block[[probs is not None for probs in found]], np.stack(hits)


def _left(found: Iterable[Block], rows: int) -> np.ndarray:
    missing = np.ones(rows, bool)
    for places, _ in found:
        missing[places] = False
    return np.flatnonzero(missing)


def _joined(found: Iterable[Block], rows: int, classes: Names) -> np.ndarray:
    joined = np.zeros((rows, len(classes or ())), np.float32)
    for places, probs in found:
        joined[places] = probs
    return joined


def _batches(places: np.ndarray, size: int) -> list[np.ndarray]:
    return [places[start : start + size] for start in range(0, len(places), size)]
