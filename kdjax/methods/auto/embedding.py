"""Places rows in a small space where those of one class tend to lie close."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.utils.extmath import randomized_svd

from kdjax.methods.auto.convolutions import RandomConvolutions
from kdjax.problem.rows import Rows
from kdjax.problem.scaling import Scaling

_DIMENSIONS = 48
_SAMPLE_ROWS = 2000
_SAMPLE_VALUES = 2**25
_OUTLIER = 4.0
_LEAST_PROBABILITY = 1e-6

#: Gives the features of the rows at some positions.
View = Callable[[np.ndarray], np.ndarray]


def of_rows(rows: Rows, scaling: Scaling, *, sequential: bool) -> list[np.ndarray]:
    """One view of the values themselves and, for sequences, one of their local shapes."""
    sample, lengths = _sample(rows.values), rows.filled_lengths()

    def values(index: np.ndarray) -> np.ndarray:
        # A rare value of a nearly constant feature would otherwise decide a row's neighbours.
        x = np.clip(scaling(rows.values[index]), -_OUTLIER, _OUTLIER)
        if rows.lengths is not None:
            x[np.arange(x.shape[1]) >= lengths[index, None]] = 0
        return x.reshape(len(index), -1)

    def series(index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = scaling(rows.values[index])
        return x.reshape(*x.shape[:2], -1), lengths[index]

    views = [_reduce(values, len(lengths), sample)]
    if sequential:
        convolve = RandomConvolutions(*series(sample))
        views.append(
            _reduce(lambda i: convolve(*series(i)), len(lengths), sample, standardise=True)
        )
    return views


def of_teachers(
    answers: Sequence[np.ndarray], weights: np.ndarray, row_views: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """One view of all the teachers' log-probabilities.

    A teacher tends to make the same mistake on all rows of a class that it does not know, so
    its answer tells that class apart all the same.
    """
    blocks = []
    for probs, weight in zip(answers, weights, strict=True):
        if not weight:
            continue
        logs, answered = np.log(probs + _LEAST_PROBABILITY), probs.any(1)
        logs -= logs.mean(1, keepdims=True)
        if row_views and 0 < answered.sum() < len(probs):
            # Left alike, the unanswered rows would become one another's neighbours.
            points = np.hstack(row_views)
            model = Ridge().fit(points[answered], logs[answered])
            logs[~answered] = model.predict(points[~answered]).reshape(-1, logs.shape[1])
        blocks.append(np.float32(weight) * unit_variance(logs))
    if not blocks:
        return []
    joined = np.concatenate(blocks, axis=1)
    return [np.float32(weights.max()) * _reduce(joined.__getitem__, len(joined), _sample(joined))]


def unit_variance(x: np.ndarray) -> np.ndarray:
    """Centred, with a total variance of 1; or zeros, if all rows are alike."""
    x = x - x.mean(0, dtype=np.float64).astype(np.float32)
    spread = np.sqrt(np.square(x).sum(1).mean())
    return x / spread if spread > 1e-5 else np.zeros_like(x)


def _sample(values: Any) -> np.ndarray:
    size = min(_SAMPLE_ROWS, max(_DIMENSIONS, _SAMPLE_VALUES // values[0].size))
    return np.random.default_rng(0).permutation(len(values))[:size]


def _reduce(view: View, rows: int, sample: np.ndarray, *, standardise: bool = False) -> np.ndarray:
    """Every row's main components, as found on `sample`."""
    seen = view(sample)
    mean, scale = seen.mean(0), seen.std(0) + 1e-6 if standardise else 1
    axes = randomized_svd((seen - mean) / scale, min(_DIMENSIONS, *seen.shape), random_state=0)[2]
    blocks = np.split(np.arange(rows), range(len(sample), rows, len(sample)))
    return unit_variance(
        np.concatenate([(view(block) - mean) / scale @ axes.T for block in blocks])
    )
