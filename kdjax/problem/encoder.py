"""The one fitted step from the user's rows to what a model reads."""

from typing import Any, NamedTuple, Self

import numpy as np

from kdjax.problem.rows import RawRows, Rows, as_rows, by_name
from kdjax.problem.scaling import (
    ClippedStandardisation,
    Scaling,
    Standardisation,
    cells,
    fit_scaling,
    sample,
)

_COARSE = 2**-13  # Over this share of its size, float32 gives a feature a thousand values.
_ROUNDING = 2**-38  # Under this share, its differences are taken for float64's rounding.
_TRIAL_ROWS = 7
_TRIAL_STEPS = 24


class Encoder(NamedTuple):
    """A model reads `encoder.scaling(encoder.read(x).values)`.

    `read` runs on the host, and is the same for a whole sweep. `scaling` is a pytree that runs on
    the device, and each split fits its own.

    Attributes:
        input_shape: A row's shape. Its first size is None if sequences may have any length.
        feature_names: The columns that it takes from a DataFrame.
        fill: "interpolate" if it closes gaps (NaN) in sequences.
        origin: What it subtracts in float64, where float32 would lose a feature's differences.
    """

    input_shape: tuple[int | None, ...]
    feature_names: tuple[str, ...] | None = None
    fill: str | None = None
    origin: np.ndarray | None = None
    scaling: Scaling = Standardisation(np.zeros(1, np.float32), np.ones(1, np.float32))

    @property
    def ragged(self) -> bool:
        return self.input_shape[0] is None

    @property
    def raw_scaling(self) -> Scaling:
        """`scaling` for rows that have not been `read`. With an origin, its mean is float64."""
        if self.origin is None:
            return self.scaling
        return self.scaling._replace(mean=self.origin + self.scaling.mean)

    def with_raw_scaling(self, scaling: Scaling) -> Self:
        if scaling.mean.dtype != np.float64:
            return self._replace(origin=None, scaling=scaling)
        zeros = np.zeros_like(scaling.mean, np.float32)
        return self._replace(origin=scaling.mean, scaling=scaling._replace(mean=zeros))

    def read(self, x: RawRows, name: str = "x", index: np.ndarray | None = None) -> Rows:
        """The rows `index` of `x`, by default all, as checked numbers."""
        return as_rows(by_name(x, self.feature_names, name), name, index, self.fill, self.origin)

    def fit_origin(self, x: RawRows, index: np.ndarray, rows: Rows, *, per_feature: bool) -> Self:
        """With an origin, if `rows`, which were read from `x[index]`, lost too much."""
        width, some = (
            rows.values.shape[-1] if per_feature else 1,
            sample(rows, np.arange(len(index))),
        )
        rounded = cells(rows, some, width)
        if rounded.dtype != np.float32 or getattr(x, "dtype", None) == np.float32:
            return self
        by_feature = np.sort(np.ascontiguousarray(rounded.T), axis=1)
        low, median, high = by_feature[:, np.array([1, 10, 19]) * len(rounded) // 20].T.astype(
            float
        )
        if not (coarse := high - low < _COARSE * abs(median)).any():
            return self
        shifted = self._replace(origin=median).read(x, index=index[some])
        exact = cells(shifted, np.arange(len(some)), width).astype(float)
        lost = (exact != (rounded - median).astype(np.float32)).any(0)
        whole = ((exact + median) % 1 == 0).all(0)
        needed = coarse & lost & (exact.std(0) > np.where(whole, 0, _ROUNDING * abs(median)))
        return self._replace(origin=np.where(needed, median, 0)) if needed.any() else self

    def fit(self, rows: Rows, index: np.ndarray, *, per_feature: bool, robust: bool = True) -> Self:
        """With a scaling that suits the rows `index`."""
        scaling = fit_scaling(rows, index, per_feature=per_feature, robust=robust)
        return self._replace(scaling=scaling)

    def trial_rows(self) -> tuple[RawRows, dict[str, np.ndarray]]:
        """Random rows on the scale of the data, as a student and as an export take them.

        They have gaps and unequal lengths if those are allowed.
        """
        rng, (mean, deviation, *_) = np.random.default_rng(0), self.raw_scaling
        shape = (_TRIAL_ROWS, *(size or _TRIAL_STEPS for size in self.input_shape))
        x = (mean + deviation * rng.normal(size=shape)).astype(mean.dtype)
        lengths = np.full(_TRIAL_ROWS, shape[1], np.int32)
        if self.ragged:
            lengths = np.linspace(1, _TRIAL_STEPS, _TRIAL_ROWS).astype(np.int32)
        if self.fill:
            gaps = rng.random(shape) < 0.3
            gaps[np.arange(_TRIAL_ROWS), lengths // 2] = False
            x[gaps] = np.nan
        if not self.ragged:
            return x, {"x": x}
        return [row[:n] for row, n in zip(x, lengths, strict=True)], {"x": x, "lengths": lengths}

    def to_json(self) -> dict[str, object]:
        return self._asdict() | {"scaling": self.scaling._asdict()}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        """Raises `ValueError`, `KeyError` or `TypeError` if the document is not one."""
        if (fill := document.get("fill")) not in (None, "interpolate"):
            raise ValueError(f"unknown fill {fill!r}")
        names, origin, stored = (
            document["feature_names"],
            document.get("origin"),
            document["scaling"],
        )
        kind = ClippedStandardisation if "limit" in stored else Standardisation
        return cls(
            tuple(document["input_shape"]),
            names and tuple(names),
            fill,
            None if origin is None else np.array(origin, np.float64),
            kind(*(np.array(stored[name], np.float32) for name in kind._fields)),
        )
