"""Class names: from what users write to indices."""

import numbers
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from kdjax.errors import InputError

ClassName = str | int
UNLABELLED = -1


def class_names(values: Iterable[Any]) -> tuple[ClassName, ...]:
    """Plain strings and integers, whatever NumPy or pandas made of them."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"classes must be a list of names, not {values!r}.")
    return tuple(map(_class_name, values))


def _class_name(value: Any) -> ClassName:
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, str | int):
        return value
    if isinstance(value, numbers.Real) and float(value).is_integer():
        return int(float(value))  # a NaN among integer labels turns them all into floats
    raise InputError(f"{value!r} is no class name: use strings or whole numbers.")


def as_labels(y: Any, rows: int, name: str = "y") -> np.ndarray:
    """`y` as a vector with an entry a row; None or NaN where a row has no label."""
    if y is None:
        return np.full(rows, np.nan)
    # From a list, NumPy would turn a NaN among strings into the string "nan".
    labels = np.asarray(y, dtype=object if isinstance(y, list | tuple) else None)
    if labels.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"{name} has shape {labels.shape}, but needs one class name for each of {rows} rows, "
            "with None or NaN where a row has no label."
        )
    return labels.reshape(rows)


def distinct(labels: np.ndarray) -> tuple[ClassName, ...]:
    return class_names(pd.factorize(labels)[1])


class Classes:
    """The student's classes, and where each name that the teachers or labels use falls in them."""

    def __init__(
        self,
        taught: Sequence[ClassName],
        labelled: Sequence[ClassName],
        listed: Sequence[ClassName] | None = None,
    ):
        names = {*taught, *labelled, *(listed or ())}
        self._spelling = _common_spelling(names)
        if listed is None:
            self.names = tuple(sorted(set(self._spelling.values())))
            _refuse_near_duplicates(self.names)
            if -1 in labelled and -1 not in self._spell(taught):
                raise InputError(
                    "y holds -1, which no teacher knows. If it means 'no label', write None or "
                    "NaN there. If it is a class, list it in classes=."
                )
        else:
            self.names = self._spell(listed)
            if len(set(self.names)) < len(self.names):
                raise InputError(f"classes= lists a name twice: {list(listed)}.")
        self._index = {name: index for index, name in enumerate(self.names)}

    def _spell(self, names: Iterable[ClassName]) -> tuple[ClassName, ...]:
        return tuple(self._spelling.get(name, name) for name in names)

    def indices(self, names: Iterable[ClassName], source: str) -> list[int]:
        """The position of each name. `source` says whose names they are, for the error."""
        names = self._spell(names)
        if unknown := [name for name in names if name not in self._index]:
            raise InputError(
                f"{source} has the class {unknown[0]!r}, which is not among the student's "
                f"classes {list(self.names)}. Correct it, or list it in classes=."
            )
        return [self._index[name] for name in names]

    def encode(self, labels: np.ndarray, source: str) -> np.ndarray:
        """Labels as class indices, `UNLABELLED` where there is none."""
        codes, names = pd.factorize(labels)
        return np.array([*self.indices(class_names(names), source), UNLABELLED], np.int32)[codes]


def _common_spelling(names: set[ClassName]) -> dict[ClassName, Any]:
    """A file's header says "3" where the labels say 3: beside numbers, such text is the number."""
    texts = [name for name in names if isinstance(name, str)]
    if len(texts) == len(names):
        return {name: name for name in names}
    if words := [text for text in texts if not re.fullmatch(r"0|-?[1-9]\d*", text)]:
        number = next(name for name in names if not isinstance(name, str))
        raise InputError(
            f"Class names mix text ({min(words)!r}) and numbers ({number!r}). Name the classes "
            "one way in the labels and every teacher, and write None or NaN for 'no label'."
        )
    return {name: int(name) if isinstance(name, str) else name for name in names}


def _refuse_near_duplicates(names: Sequence[ClassName]) -> None:
    seen: dict[str, ClassName] = {}
    for name in names:
        if (other := seen.setdefault("".join(str(name).casefold().split()), name)) != name:
            raise InputError(
                f"The classes {other!r} and {name!r} differ only in case or spacing. Spell them "
                "alike if they are one class, or list both in classes= if they are two."
            )
