"""What `model="auto"` trains: a student that suits the rows, and how to train it."""

import math
import re
from collections.abc import Mapping

import numpy as np

from kdjax.models.base import Model
from kdjax.models.cnn import CNN
from kdjax.models.conv1d import Conv1D
from kdjax.models.mlp import MLP
from kdjax.models.tabular import auto_tabular
from kdjax.problem.encoder import Encoder
from kdjax.problem.rows import Rows
from kdjax.problem.scaling import sample

#: A model, and defaults for arguments of `sweep`: `learning_rate`, `weight_decay`, `warmup`,
#: `epochs`, `steps` or `batch_size`. The user's own arguments override them.
Choice = tuple[Model, Mapping[str, float]]

_SHORTEST_SERIES = 16
_SMALLEST_IMAGE = 10  # the least that the CNN takes
_NEIGHBOURS = range(1, 5)  # A series may interleave a few readings.
_ALIKE = 0.7
_STRIDED_STEPS = 240
_MOST_STRIDED_VALUES = 32  # Each costs weights.
_MANY_SERIES = 1000


def choose(encoder: Encoder, rows: Rows, train: np.ndarray) -> Choice:
    """The student for `rows`, judged by those that are trained on, `train`."""
    shape, some = rows.values.shape[1:], sample(rows, train)
    if len(shape) == 3 and min(shape[:2]) >= _SMALLEST_IMAGE:
        return CNN(), {}
    if len(shape) > 2:
        return MLP(), {}
    if encoder.ragged or encoder.fill:
        return _for_series(rows, train)
    x = np.asarray(rows.values[some], float)
    if len(shape) == 2:
        return (CNN(), {}) if _are_grey_images(x) else _for_series(rows, train)
    if encoder.table is None and _may_name_steps(encoder.feature_names) and _are_series(x):
        return _for_series(rows, train)
    return auto_tabular(encoder, len(train))


def _for_series(rows: Rows, train: np.ndarray) -> Choice:
    length, channels = np.median(rows.filled_lengths()[train]), math.prod(rows.values.shape[2:])
    stride = 1
    while length > stride * _STRIDED_STEPS and 2 * stride * channels <= _MOST_STRIDED_VALUES:
        stride *= 2
    batch_size = 16 if len(train) < _MANY_SERIES else 64
    epoch = math.ceil(len(train) / batch_size)
    steps = max(1500, min(50 * epoch, 6000), 20 * epoch)
    training = {"steps": steps, "batch_size": batch_size, "weight_decay": 0.1, "warmup": 0.05}
    return Conv1D(stride=stride), training


def _may_name_steps(names: tuple[str, ...] | None) -> bool:
    """Whether the columns have no names, or names that differ only in numbers, as t1 and t2 do."""
    return len({re.sub(r"[\d.]+", "", name) for name in names or ()}) <= 1


def _are_series(x: np.ndarray) -> bool:
    """Whether neighbouring columns of `[rows, columns]` are alike, and no image explains it."""
    if x.shape[1] < _SHORTEST_SERIES:
        return False
    z = _standardised(x)
    lag = min(_NEIGHBOURS, key=lambda lag: _distance(z, lag))
    low, high = np.sort([x[:, lag:].std(0), x[:, :-lag].std(0)], axis=0)
    share_a_unit = np.mean(high <= 2 * low) > 0.5
    return bool(share_a_unit) and _are_alike(z, lag) and not _are_flat_images(z)


def _are_flat_images(z: np.ndarray) -> bool:
    """Whether, for some width, a pixel is more like the one below it than like those further off.

    A seasonal series is also like itself one period on, but it stays so many periods on.
    """
    size = z.shape[1]
    for width in range(6, math.isqrt(5 * size) + 1):
        height, rest = divmod(size, width)
        short, long = sorted((height, width))
        if rest or long > short * (5 if short >= 16 else 2):  # Colour triples one side.
            continue
        across = range(width // 2, width // 2 + min(width // 4, len(_NEIGHBOURS)))
        further = min(_distance(z, lag) for lag in (*across, height // 2 * width))
        if _distance(z, width) < 0.8 * further:
            return True
    return False


def _are_grey_images(x: np.ndarray) -> bool:
    """Neighbouring pixels are alike along both axes, where neighbouring channels need not be."""
    short, long = sorted(x.shape[1:])
    if short < _SMALLEST_IMAGE or long > 2 * short:
        return False
    z = _standardised(x)
    return _are_alike(z, 1) and _are_alike(z.swapaxes(1, 2), 1)


def _standardised(x: np.ndarray) -> np.ndarray:
    deviation = x.std(0)
    return (x - x.mean(0)) / np.where(deviation > 0, deviation, 1)


def _distance(z: np.ndarray, lag: int) -> float:
    """The mean squared difference of values that are `lag` apart on the last axis."""
    return float(np.square(z[..., lag:] - z[..., :-lag]).mean())


def _are_alike(z: np.ndarray, lag: int) -> bool:
    of_any_two = 2 * z.var(-1, ddof=1).mean()
    return bool(_distance(z, lag) < _ALIKE * of_any_two)
