"""Features of sequences that need no training, after ROCKET (Dempster et al., 2020)."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_TAPS = 9
_DILATIONS = 6
_VALUES_A_BLOCK = 2**20


class RandomConvolutions:
    """Pools sequences, `[rows, steps, channels]`, through random dilated kernels.

    Each kernel gives two features: its largest response, and how often it exceeds a threshold.
    The thresholds are responses to rows of `sample`, so they suit any scale.
    """

    def __init__(self, sample: np.ndarray, lengths: np.ndarray, kernels: int = 256, seed: int = 0):
        rng = np.random.default_rng(seed)
        widest = max(1, (lengths.max() - 1) // (_TAPS - 1))
        self._dilations = np.unique(np.geomspace(1, widest, _DILATIONS).astype(int))
        count = kernels // len(self._dilations)
        shape = (len(self._dilations), sample.shape[-1], _TAPS, count)
        weights = rng.standard_normal(shape, np.float32)
        self._kernels = weights - weights.mean(2, keepdims=True)
        rows, each = rng.integers(len(sample), size=count), np.arange(count)
        # Just off a response, so that rounding cannot decide whether it exceeds itself.
        self._thresholds = [
            responses[each, rng.integers(lengths[rows]), each] + 1e-3
            for responses in self._responses(sample[rows], lengths[rows])
        ]

    def __call__(self, x: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        size = max(1, _VALUES_A_BLOCK // (x.shape[1] * max(self._kernels.shape[-1], x.shape[2])))
        blocks = (slice(start, start + size) for start in range(0, len(x), size))
        return np.concatenate([self._pool(x[block], lengths[block]) for block in blocks])

    def _pool(self, x: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        pooled = []
        for responses, threshold in zip(self._responses(x, lengths), self._thresholds, strict=True):
            pooled += [responses.max(1), (responses > threshold).sum(1) / lengths[:, None]]
        return np.concatenate(pooled, axis=1, dtype=np.float32)

    def _responses(self, x: np.ndarray, lengths: np.ndarray) -> Iterator[np.ndarray]:
        """For each dilation `[rows, steps, kernels]`, with `-inf` past a row's end."""
        padding = np.arange(x.shape[1]) >= lengths[:, None]
        x = np.where(padding[..., None], 0, x)
        for dilation, kernels in zip(self._dilations, self._kernels, strict=True):
            reach = dilation * (_TAPS // 2)
            padded = np.pad(x, ((0, 0), (reach, reach), (0, 0)))
            windows = sliding_window_view(padded, 2 * reach + 1, axis=1)[..., ::dilation]
            responses = np.tensordot(windows, kernels, 2)
            responses[padding] = -np.inf
            yield responses
