"""A trained model that needs no teacher."""

import os
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from scipy.special import softmax

from kdjax import rows as row_arrays
from kdjax.classes import ClassName
from kdjax.errors import InputError
from kdjax.export import description, folder
from kdjax.training import Trained


class Student:
    """A classifier of raw rows. `fit`, `sweep` and `load` make one.

    Attributes:
        classes: The class of each column of `predict_proba`.
        input_shape: A row's shape. Its first size is None if sequences may have any length.
        feature_names: If it was trained on a DataFrame, the columns that it reads, by name.
        model: The Flax module. `model.apply(variables, scaling(x)).logits` is the whole student.
        variables: Its parameters and batch statistics, as NumPy arrays.
        scaling: Its input's `mean` and `deviation`.
    """

    def __init__(
        self,
        trained: Trained,
        *,
        classes: tuple[ClassName, ...],
        input_shape: tuple[int | None, ...],
        feature_names: tuple[str, ...] | None,
    ):
        self.model, self.variables, self.scaling = trained.model, trained.variables, trained.scaling
        self.classes, self.input_shape, self.feature_names = classes, input_shape, feature_names

    def __repr__(self) -> str:
        model = type(self.model).__name__
        return f"Student({model}, input_shape={self.input_shape}, classes={self.classes})"

    def predict_proba(self, x: Any) -> np.ndarray:
        """`[rows, classes]`."""
        if not row_arrays.count_rows(x):
            return np.empty((0, len(self.classes)), np.float32)
        rows = row_arrays.as_rows(row_arrays.by_name(x, self.feature_names))
        shape = rows.values.shape[1:]
        any_length = self.input_shape[0] is None or (
            rows.lengths is not None and self.model.reads_lengths
        )
        ragged = rows.lengths is not None
        if shape[any_length:] != self.input_shape[any_length:] or ragged > any_length:
            found = "unequal length" if ragged > any_length else f"shape {shape}"
            raise InputError(f"The student reads rows of shape {self.input_shape}, not of {found}.")
        return softmax(Trained(self.model, self.variables, self.scaling)(*rows).logits, axis=1)

    def predict(self, x: Any) -> np.ndarray:
        """The likeliest class of each row."""
        return np.asarray(self.classes)[self.predict_proba(x).argmax(1)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder. A student already there is replaced whole or not at all."""
        described = description.Description(
            self.model, self.scaling, self.classes, self.input_shape, self.feature_names
        )
        folder.write(Path(path), description.to_json(described), self.variables)


def load(path: str | os.PathLike[str], module: nn.Module | None = None) -> Student:
    """Reads a saved student. One that was made from your own `module` needs it again.

    Nothing in the folder is unpickled or run.
    """
    path = Path(path)
    document = folder.read_description(path)
    saved = description.from_json(document, module, source=path)
    shape = (1, *(size or 1 for size in saved.input_shape))
    target = jax.eval_shape(
        lambda x: saved.model.init(jax.random.key(0), x), jax.ShapeDtypeStruct(shape, np.float32)
    )
    return Student(
        Trained(saved.model, folder.read_variables(path, document, target), saved.scaling),
        classes=saved.classes,
        input_shape=saved.input_shape,
        feature_names=saved.feature_names,
    )
