"""Standardising rows, so that neither a few cells nor rounding decides a feature's scale."""

from typing import NamedTuple

import chex
import numpy as np

from kdjax.problem import lazy
from kdjax.problem.rows import Rows

_SAMPLE_VALUES = 2**21
_FEW = 0.05  # the largest share of a feature's cells that can be outliers
_GAP = 8  # Outliers lie this many times further from the median than any other cell.
_LEAST_VARYING = 0.02
_FLOAT32 = np.finfo(np.float32)


class Standardisation(NamedTuple):
    """A mean and a deviation for each feature or channel, or one of each for all values."""

    mean: np.ndarray
    deviation: np.ndarray

    def __call__(self, x: chex.Array) -> chex.Array:
        centred = x.astype(self.mean.dtype) - _along_last(self.mean, x)
        return centred.astype(np.float32) / _along_last(self.deviation, x)


class ClippedStandardisation(NamedTuple):
    """For features with outliers, which are held to `limit` deviations from the mean."""

    mean: np.ndarray
    deviation: np.ndarray
    limit: np.ndarray

    def __call__(self, x: chex.Array) -> chex.Array:
        limit = _along_last(self.limit, x)
        with np.errstate(over="ignore"):
            return Standardisation(self.mean, self.deviation)(x).clip(-limit, limit)


Scaling = Standardisation | ClippedStandardisation


def fit_scaling(
    rows: Rows, index: np.ndarray, *, per_feature: bool, robust: bool = True
) -> Scaling:
    """Standardises the rows `index`, padding aside. A constant feature is only centred.

    Without `robust`, every cell counts, as it did in the checkpoints of version 1.
    """
    width = rows.values.shape[-1] if per_feature else 1
    # Measured from a value of the data, the sums do not cancel and a constant gives exactly 0.
    first = rows.values[index[0]].reshape(-1, width)[0].astype(np.float64)
    mean, deviation, extremes = _moments(rows, index, first)
    if not robust:
        return Standardisation(mean, np.where(deviation < _FLOAT32.tiny, 1, deviation))

    median, reach = _ordinary_range(cells(rows, sample(rows, index), width))
    clipped = abs(extremes - median).max(0) > _GAP * reach
    if clipped.any():
        inner_mean, inner_deviation, _ = _moments(rows, index, median, _GAP * reach)
        clipped &= deviation / 2 > inner_deviation
        mean = np.where(clipped, inner_mean, mean)
        deviation = np.where(clipped, inner_deviation, deviation)

    rounding = (deviation > 0) & (deviation <= _FLOAT32.eps * abs(mean))
    deviation = np.where(rounding, np.maximum(abs(mean), 1), deviation)
    deviation[deviation < _FLOAT32.tiny] = 1
    if not clipped.any():
        return Standardisation(mean, deviation)
    limit = np.where(clipped, 2 * reach / deviation, _FLOAT32.max)
    return ClippedStandardisation(mean, deviation, limit.astype(np.float32))


def sample(rows: Rows, index: np.ndarray) -> np.ndarray:
    """Evenly spaced entries of `index`, few enough to sort their values."""
    row_values = int(np.prod(rows.values.shape[1:]))
    most = min(_SAMPLE_VALUES, lazy.BLOCK_BYTES // 8) // row_values
    return index[:: -(-len(index) // max(1, most))]


def cells(rows: Rows, index: np.ndarray, width: int) -> np.ndarray:
    """The values of the rows `index`, padding aside, as `[cells, width]`."""
    values, lengths = rows.take(index)
    if lengths is not None:
        values = values[np.arange(values.shape[1]) < lengths[:, None]]
    return values.reshape(-1, width)


def _moments(
    rows: Rows, index: np.ndarray, centre: np.ndarray, radius: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean and deviation of the cells within `radius` of `centre`, and the extremes of all."""
    count, total, squares = np.zeros((3, len(centre)))
    low, high = centre, centre
    for block in lazy.blocks(index, rows.values):
        values = cells(rows, block, len(centre))
        low, high = np.minimum(low, values.min(0)), np.maximum(high, values.max(0))
        offsets = values - centre
        count += len(offsets)
        if radius is not None:
            beyond = abs(offsets) > radius
            offsets[beyond] = 0
            count -= beyond.sum(0)
        total += offsets.sum(0)
        squares += np.einsum("ij,ij->j", offsets, offsets)
    deviation = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
    mean = centre + total / count
    return mean.astype(np.float32), deviation.astype(np.float32), np.stack([low, high])


def _ordinary_range(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's median, and how far from it the cells reach that are no outliers.

    The reach is infinite for a feature that hardly ever varies, such as a rare category or a pixel
    at the border, since its few other values are all that it has to say.
    """
    by_feature = np.sort(np.ascontiguousarray(values.T, np.float32), axis=1)
    count = len(values)
    median = by_feature[:, count // 2].astype(np.float64)
    distances = np.sort(abs(by_feature - median[:, None]), axis=1)
    few = min(int(np.ceil(_FEW * count)), count - 1)
    tail = np.column_stack([distances[:, count - few - 1 :], np.full(len(median), np.inf)])
    beyond = np.arange(few, -1, -1)
    varying = np.count_nonzero(distances, axis=1)[:, None] - beyond
    ends = (tail[:, 1:] > _GAP * tail[:, :-1]) & (varying >= 4 * beyond)
    ends &= varying >= _LEAST_VARYING * count
    return median, np.where(ends.any(1), tail[np.arange(len(tail)), ends.argmax(1)], np.inf)


def _along_last(values: np.ndarray, x: chex.Array) -> np.ndarray:
    return values.reshape((1,) * (x.ndim - 1) + (-1,))
