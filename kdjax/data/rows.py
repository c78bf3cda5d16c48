"""What every reader of a data file returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from kdjax.data.classes import ClassName, Spellings, label_spellings


@dataclass(frozen=True)
class Rows:
    """The rows of a data file. Labels stay text until the other files' class names are known."""

    path: Path
    values: np.ndarray
    labels: pd.Series
    """Each row's label as written, or a missing value, indexed by line."""
    feature_names: tuple[str, ...] | None = None
    is_series: bool = False

    @property
    def x(self) -> np.ndarray | pd.DataFrame:
        """The features, as a DataFrame where they have names."""
        if self.feature_names is None:
            return self.values
        return pd.DataFrame(self.values, columns=list(self.feature_names))

    @property
    def spellings(self) -> Spellings:
        return label_spellings(self.path, self.labels)

    def y(self, classes: Mapping[str, ClassName]) -> np.ndarray:
        """Each row's class. With None for the rows that have no label, it is an object array."""
        labels = [classes.get(label) for label in self.labels]
        return np.array(labels, dtype=object if None in labels else None)
