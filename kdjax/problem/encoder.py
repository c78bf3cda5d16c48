"""The fitted step from checked rows to what a model reads."""

from typing import NamedTuple, Self

import chex
import numpy as np

from kdjax.problem import lazy
from kdjax.problem.rows import RawRows, Rows, as_rows, by_name


class Scaling(NamedTuple):
    """A mean and a deviation for each feature or channel, or one of each for all values."""

    mean: np.ndarray
    deviation: np.ndarray

    def __call__(self, x: chex.Array) -> chex.Array:
        shape = (1,) * (x.ndim - 1) + (-1,)
        return (x.astype(np.float32) - self.mean.reshape(shape)) / self.deviation.reshape(shape)


class Encoder(NamedTuple):
    """A model reads `encoder.scaling(encoder.read(x).values)`.

    `read` runs on the host, and is the same for a whole sweep. `scaling` is a pytree that runs on
    the device, and each split fits its own.

    Attributes:
        input_shape: A row's shape. Its first size is None if sequences may have any length.
        feature_names: The columns that it takes from a DataFrame.
        fill: "interpolate" if it closes gaps (NaN) in sequences.
    """

    input_shape: tuple[int | None, ...]
    feature_names: tuple[str, ...] | None = None
    fill: str | None = None
    scaling: Scaling = Scaling(np.zeros(1, np.float32), np.ones(1, np.float32))

    @property
    def ragged(self) -> bool:
        return self.input_shape[0] is None

    def read(self, x: RawRows, name: str = "x") -> Rows:
        return as_rows(by_name(x, self.feature_names, name), name, fill=self.fill)

    def fit(self, rows: Rows, index: np.ndarray, *, per_feature: bool) -> Self:
        """With a scaling that suits the rows `index`."""
        return self._replace(scaling=fit_scaling(rows, index, per_feature=per_feature))


def fit_scaling(rows: Rows, index: np.ndarray, *, per_feature: bool) -> Scaling:
    """Standardises the rows `index`, padding aside. A constant feature is only centred."""
    width = rows.values.shape[-1] if per_feature else 1
    origin = rows.values[index[0]].reshape(-1, width)[0].astype(np.float64)
    count, total, squares = 0, np.zeros(width), np.zeros(width)
    for block in lazy.blocks(index, rows.values):
        values, lengths = rows.take(block)
        if lengths is not None:
            values = values[np.arange(values.shape[1]) < lengths[:, None]]
        # Measured from a value of the data, the sums do not cancel and a constant gives exactly 0.
        offsets = values.reshape(-1, width) - origin
        count += len(offsets)
        total += offsets.sum(0)
        squares += np.einsum("ij,ij->j", offsets, offsets)
    deviation = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0)).astype(np.float32)
    deviation[deviation < np.finfo(np.float32).tiny] = 1
    return Scaling((origin + total / count).astype(np.float32), deviation)
