"""What every reader of a data file returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from kdjax.data.classes import ClassName, Spellings, label_spellings
from kdjax.data.places import place

LABEL_COLUMN = "label"


@dataclass(frozen=True)
class Reading:
    """What the user has said about how to read the data."""

    label_column: str | None = None
    id_column: str | None = None
    group_column: str | None = None
    keep_gaps: bool = False
    image_size: int | None = None


@dataclass(frozen=True)
class Rows:
    """The rows of a data file. Labels stay text until the other files' class names are known."""

    path: Path
    values: np.ndarray | list[np.ndarray]
    """An array, or a list of series of unequal length."""
    labels: pd.Series
    """Each row's label as written, or a missing value, indexed by the row's place in the file."""
    feature_names: tuple[str, ...] | None = None
    is_series: bool = False
    ids: pd.Series | None = None
    groups: pd.Series | None = None
    index: pd.Series | None = None
    """The index that pandas saved beside the rows, as text."""
    outside_spellings: Spellings | None = None
    """Where the labels came from another file, their places in that one."""

    @property
    def x(self) -> np.ndarray | list[np.ndarray] | pd.DataFrame:
        """The features, as a DataFrame where they have names."""
        if self.feature_names is None:
            return self.values
        return pd.DataFrame(self.values, columns=list(self.feature_names))

    @property
    def shape(self) -> tuple[int | None, ...]:
        """A row's shape. Its first size is None if the series differ in length."""
        shape = self.values[0].shape
        return (None, *shape[1:]) if isinstance(self.values, list) else shape

    @property
    def spellings(self) -> Spellings:
        return self.outside_spellings or label_spellings(self.path, self.labels)

    def y(self, classes: Mapping[str, ClassName]) -> np.ndarray:
        """Each row's class. With None for the rows that have no label, it is an object array."""
        labels = [classes.get(label) for label in self.labels]
        return np.array(labels, dtype=object if None in labels else None)

    def place(self, row: int) -> str:
        """Where a row, counted from 0, stands."""
        return place(self.path, self.labels.index, row)
