"""The fitted step from checked rows to what a model reads."""

from typing import Any, NamedTuple

import numpy as np

from kdjax.problem import lazy
from kdjax.problem.rows import Rows


class Scaling(NamedTuple):
    """A mean and a deviation for each feature or channel, or one of each for all values."""

    mean: Any
    deviation: Any

    def __call__(self, x: Any) -> Any:
        shape = (1,) * (x.ndim - 1) + (-1,)
        return (x.astype(np.float32) - self.mean.reshape(shape)) / self.deviation.reshape(shape)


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
