"""A black box that gives probabilities over its own classes."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, Self

import numpy as np

from kdjax.classes import ClassName, class_names
from kdjax.errors import InputError
from kdjax.rows import select
from kdjax.teachers.checks import normalised
from kdjax.teachers.outputs import DECODERS, has_named_columns

OutputKind = Literal["probabilities", "logits", "top_k", "labels"]


class Teacher:
    """Any callable from a batch of rows to their probabilities.

    It is called on the host, once for each training row, with the rows as the user gave them.

    Args:
        predict: Takes some rows, and returns `[rows, classes]`.
        classes: The name of each column; a repeated name sums its columns. By default, all of
            the student's classes in order.
        name: What messages call this teacher.
        outputs: What `predict` returns. "top_k" is probabilities for some of the classes, as a
            dict a row or with 0 or NaN for the rest, which share what is left. "labels" is a
            class name a row.
        missing: With "skip", a row of all NaN means "no answer" rather than an error.
        batch_size: The most rows in one call.
    """

    def __init__(
        self,
        predict: Callable[[Any], Any],
        classes: Iterable[Any] | None = None,
        *,
        name: str | None = None,
        outputs: OutputKind = "probabilities",
        missing: Literal["error", "skip"] = "error",
        batch_size: int = 1024,
    ):
        if not callable(predict):
            raise InputError(
                f"A teacher must be callable, and {type(predict).__name__} is not. Pass a method "
                "such as model.predict_proba, or use Teacher.from_probs for saved probabilities."
            )
        if outputs not in DECODERS:
            raise InputError(f"outputs must be one of {list(DECODERS)}, not {outputs!r}.")
        if missing not in ("error", "skip"):
            raise InputError(f"missing must be 'error' or 'skip', not {missing!r}.")
        if batch_size < 1:
            raise InputError(f"A teacher's batch_size must be at least 1, not {batch_size}.")
        self.classes = None if classes is None else class_names(classes)
        self.name = name
        self._predict, self._decode = predict, DECODERS[outputs]
        self._skip, self._batch_size = missing == "skip", batch_size
        self._saved_rows: int | None = None

    @classmethod
    def from_probs(cls, probs: Any, classes: Iterable[Any] | None = None, **options: Any) -> Self:
        """A teacher from saved answers, a row for each row of `x`, with `Teacher`'s options.

        A DataFrame's columns name the classes, unless `classes` does.
        """
        if classes is None and has_named_columns(probs):
            classes = probs.columns
        teacher = cls(lambda rows: select(probs, rows), classes, **options)
        teacher._saved_rows = len(probs)
        return teacher

    def _check_length(self, rows: int, name: str) -> None:
        if self._saved_rows not in (None, rows):
            raise InputError(
                f"Teacher {name!r} has {self._saved_rows} saved rows, but the data has {rows}. "
                "It needs one for each, in the same order.",
                teacher=name,
            )

    def _ask(
        self, x: Any, rows: np.ndarray, name: str, classes: tuple[ClassName, ...] | None
    ) -> np.ndarray:
        """Checked probabilities for the rows `rows` of `x`. `classes` is None if unknown so far."""
        answers = []
        for start in range(0, len(rows), self._batch_size):
            batch = rows[start : start + self._batch_size]
            question = select(x, batch) if self._saved_rows is None else batch
            answers.append(self._ask_once(question, batch, name, classes))
            classes = classes or tuple(range(answers[0].shape[1]))
        return np.concatenate(answers)

    def _ask_once(
        self, question: Any, rows: np.ndarray, name: str, classes: tuple[ClassName, ...] | None
    ) -> np.ndarray:
        place = f"rows {rows.min()} to {rows.max()}"
        try:
            answer = self._predict(question)
        except Exception as error:
            error.add_note(f"Raised by teacher {name!r} on {place}.")
            raise
        try:
            probs = self._decode(answer, classes)
            expected = (len(rows), len(classes) if classes else max(probs.shape[1:2], default=2))
            if probs.shape != expected:
                raise ValueError(
                    f"its shape is {probs.shape}, not {expected}. Return a column for each class, "
                    "and name the columns with classes="
                )
        except (TypeError, ValueError) as error:
            raise InputError(
                f"Teacher {name!r} gave an unusable answer for {place}: {error}.", teacher=name
            ) from None
        return normalised(probs, rows, name, skip=self._skip)
