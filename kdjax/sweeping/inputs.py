"""The user's rows, labels, teachers and splits, checked and made ready for the engine."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from kdjax.errors import InputError
from kdjax.problem import rows as row_arrays
from kdjax.problem.classes import UNLABELLED, Classes, as_labels, class_names, distinct
from kdjax.problem.splits import Split, checked, hold_out
from kdjax.teachers import asking
from kdjax.teachers.answers import Answers
from kdjax.teachers.teacher import Teacher
from kdjax.training.stage import Data
from kdjax.training.step import Batch
from kdjax.training.stream import Transform
from kdjax.training.validation import Validation

MOST_CLASSES = 100_000
MOST_ANSWERS = 2**32  # rows times all teachers' columns: 16 GiB of float32

Splits = Mapping[Hashable, Split | Callable[[int], Split]]
Augment = Callable[[Any, np.random.Generator], Any]


class Inputs:
    """Everything about the data that can be checked without asking a teacher, and then `ask`.

    Attributes:
        splits: For each split's name and seed, its rows as indices into `rows`.
        rows: The rows that some split uses.
        labels: Their class indices.
        validation: The user's validation rows that have a label, and those labels.
    """

    def __init__(
        self,
        x: Any,
        y: Any,
        *,
        teachers: Any,
        classes: Iterable[Any] | None,
        validation: tuple[Any, Any] | None,
        splits: Splits | None,
        seeds: Sequence[int],
        fill: str | None = None,
        progress: bool | None = None,
    ):
        self._fill, self._progress = fill, progress
        self._x, count = x, row_arrays.count_rows(x)
        if not count:
            raise InputError("x has no rows.")
        self.feature_names = row_arrays.feature_names(x)
        self.teachers = _named(teachers)
        for name, teacher in self.teachers.items():
            asking.check_saved(teacher, name, x)

        y = _labels_for(x, y, "y")
        given = _resolve(splits, seeds, ~pd.isna(y))
        unique = {id(split): split for split in given.values()}.values()
        self._used = np.unique(np.concatenate([part for split in unique for part in split]))
        shown = np.concatenate([part for split in unique for part in split[1:]])
        y = np.where(np.isin(self._used, shown), y[self._used], None)

        listed = None if classes is None else class_names(classes)
        taught = [name for teacher in self.teachers.values() for name in teacher.classes or ()]
        self.classes = Classes(taught, distinct(y), listed)
        if len(self.classes.names) > MOST_CLASSES:
            raise InputError(f"There are over {MOST_CLASSES:,} classes. Is y a column of ids?")
        for name, teacher in self.teachers.items():
            self.classes.indices(teacher.classes or (), f"Teacher {name!r}")
        self.labels = self.classes.encode(y, "y")
        self.rows = row_arrays.as_rows(x, "x", self._used, fill)
        self.row_shape = self.rows.values.shape[1:]
        self.splits = _map(given, lambda s: Split(*(np.searchsorted(self._used, p) for p in s)))
        self.validation = None if validation is None else self._read_validation(validation)

    @property
    def ragged(self) -> bool:
        """Whether the rows are sequences of unequal length."""
        parts = [self.rows] if self.validation is None else [self.rows, self.validation[0]]
        return any(rows.lengths is not None for rows in parts)

    def _read_validation(self, validation: Any) -> tuple[row_arrays.Rows, np.ndarray]:
        if not isinstance(validation, tuple | list) or len(validation) != 2:
            raise InputError("validation must be a pair, (x, y).")
        name = "The validation data"
        x = row_arrays.by_name(validation[0], self.feature_names, name)
        y = _labels_for(x, validation[1], "The validation y", name)
        if not len(labelled := np.flatnonzero(~pd.isna(y))):
            raise InputError(f"{name} has no labelled row.")
        rows = row_arrays.as_rows(x, name, labelled, self._fill)
        ragged = rows.lengths is not None or self.rows.lengths is not None
        if (shape := rows.values.shape[1:])[ragged:] != self.row_shape[ragged:]:
            raise InputError(f"{name} has rows of shape {shape}, and x of {self.row_shape}.")
        return rows, y[labelled]

    def hold_out(self, groups: Any) -> None:
        """Gives each split that has no validation rows a fifth of its labelled ones."""
        if groups is not None:
            groups = _labels_for(self._x, groups, "groups")[self._used]
            if pd.isna(groups).any():
                raise InputError("groups must name a group for every row.")
            groups = pd.factorize(groups)[0]
        if self.validation is None:
            hold = functools.partial(hold_out, labels=self.labels, groups=groups)
            self.splits = _map(self.splits, lambda s: s if len(s.validation) else hold(s))

    def validation_of(self, split: Split) -> Validation | None:
        if len(split.validation):
            return Validation(split.validation, self.labels[split.validation])
        if self.validation is None:
            return None
        labels = self.classes.encode(self.validation[1], "The validation y")
        return Validation(len(self._used) + np.arange(len(labels)), labels)

    def labels_of(self, split: Split) -> np.ndarray:
        """The training rows' labels, less those that the split hides."""
        return np.where(np.isin(split.train, split.labelled), self.labels[split.train], UNLABELLED)

    def ask(self) -> dict[str, np.ndarray]:
        """Each teacher's answers about the rows that some split trains on, by its number."""
        rows, names = self._used[self._asked()], self.classes.names or None
        columns = sum(len(t.classes or self.classes.names) for t in self.teachers.values())
        if len(self._used) * columns > MOST_ANSWERS:
            raise InputError(
                f"The teachers' answers would be {len(self._used):,} rows of {columns:,} numbers, "
                f"over the limit of {MOST_ANSWERS:,} in all. Use fewer rows or teachers."
            )
        answers = {}
        # A fault in saved answers shows before any teacher has been paid to answer.
        numbered = enumerate(self.teachers.items())
        for number, (name, teacher) in sorted(numbered, key=lambda t: t[1][1]._saved is None):
            classes = teacher.classes or names
            probs = asking.ask(teacher, name, classes, self._x, rows, self._progress)
            answers[str(number)], names = probs, names or tuple(range(probs.shape[1]))
        return answers

    def change_since(self, answers: Mapping[str, np.ndarray]) -> str:
        """Names a teacher that no longer gives the `answers` of an earlier `ask`, if any."""
        rows = self._used[self._asked()]
        for number, (name, teacher) in enumerate(self.teachers.items()):
            classes = teacher.classes or self.classes.names or None
            if change := asking.change_since(
                answers[str(number)], teacher, name, classes, self._x, rows
            ):
                return change
        return ""

    def data(self, answers: Mapping[str, np.ndarray] | None) -> Data:
        """What all runs share: `rows`, then those of `validation`, with the `answers` of `ask`."""
        rows, aligned = self.rows, None
        if self.validation is not None:
            rows = row_arrays.concatenate(rows, self.validation[0])
        if answers:
            if not self.classes.names:
                self.classes = Classes(range(answers["0"].shape[1]), ())
            aligned = self._align([answers[str(number)] for number in range(len(answers))])
            probs = np.zeros((len(rows.values), aligned.probs.shape[1]), np.float32)
            probs[self._asked()] = aligned.probs
            aligned = aligned.replace(probs=probs)
        if len(self.classes.names) < 2:
            raise InputError(f"A student needs two or more classes, not {self.classes.names}.")
        return Data(rows, aligned, self.classes.names, tuple(self.teachers), self._used)

    def _asked(self) -> np.ndarray:
        trains = np.zeros(len(self._used), bool)
        for split in {id(split): split for split in self.splits.values()}.values():
            trains[split.train] = True
        return np.flatnonzero(trains)

    def _align(self, answers: Sequence[np.ndarray]) -> Answers:
        names = self.classes.names
        columns = [self.classes.indices(t.classes or names, "") for t in self.teachers.values()]
        return Answers.align(answers, columns, len(names))

    def augmenting(self, augment: Augment, *, teachers_too: bool) -> Transform:
        """A transform that augments a batch, and asks the teachers about what comes out."""
        if self.ragged or self.feature_names:
            raise InputError("augment needs x to be an array.")
        for name, teacher in self.teachers.items():
            if teachers_too and teacher._saved is not None:
                raise InputError(f"Teacher {name!r} is saved, so it cannot see augmented rows.")

        def transform(batch: Batch, index: np.ndarray, rng: np.random.Generator) -> Batch:
            rows = self._used[index]
            x = augment(row_arrays.select(self._x, rows), rng)
            values = row_arrays.as_rows(x, "An augmented batch", fill=self._fill).values
            if values.shape != batch.x.shape:
                raise InputError(f"augment turned the shape {batch.x.shape} into {values.shape}.")
            if batch.teachers is None:
                return batch._replace(x=values)
            answers = [
                asking.ask_once(teacher, name, teacher.classes or self.classes.names, x, rows)
                for name, teacher in self.teachers.items()
            ]
            return batch._replace(x=values, teachers=self._align(answers))

        return transform


def _labels_for(x: Any, y: Any, name: str, x_name: str = "x") -> np.ndarray:
    labels = as_labels(y, row_arrays.count_rows(x, x_name), name)
    row_arrays.check_index(row_arrays.index_of(y), x, name)
    return labels


def _named(teachers: Any) -> dict[str, Teacher]:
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


def _resolve(
    splits: Splits | None, seeds: Sequence[int], has_label: np.ndarray
) -> dict[tuple[Hashable, int], Split]:
    """A split for each name and seed. Seeds share one object unless the split depends on them."""
    if splits is None:
        splits = {None: Split(np.arange(len(has_label)))}
    if not isinstance(splits, Mapping) or not splits:
        raise InputError("splits must be a dict from names to kdjax.Split.")
    resolved = {}
    for name, split in splits.items():
        check = functools.partial(checked, has_label=has_label, name=f"Split {name!r}")
        shared = None if callable(split) else check(split)
        for seed in seeds:
            resolved[name, seed] = shared or check(split(seed))  # type: ignore[operator]
    return resolved


def _map(splits: dict[Any, Split], change: Callable[[Split], Split]) -> dict[Any, Split]:
    """Changes each distinct split once, so that what was shared stays shared."""
    changed = {key: change(split) for key, split in {id(s): s for s in splits.values()}.items()}
    return {key: changed[id(split)] for key, split in splits.items()}
