"""Weights of 8 bits, with a scale for each output of a layer."""

from typing import NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from kdjax.errors import InputError
from kdjax.export.description import Description
from kdjax.models.base import Variables

_LARGEST = 127
_FEWEST_WEIGHTS = 512  # A smaller array would save less than its scales and nodes cost.
_TOLERANCE = 0.05


class Int8(NamedTuple):
    """The weights `levels * scales`. Both have all the axes, so `jax.tree.map` can move them."""

    levels: np.ndarray
    scales: np.ndarray


def packed(variables: Variables) -> Variables:
    """With an `Int8` in place of each large kernel or embedding."""
    return jax.tree.map(_packed, variables)


def rounded(variables: Variables) -> Variables:
    """With the values that `packed` stands for. Rounding them again changes nothing."""

    def unpacked(weights: Int8 | np.ndarray) -> np.ndarray:
        return weights.levels * weights.scales if isinstance(weights, Int8) else weights

    return jax.tree.map(lambda weights: unpacked(_packed(weights)), variables)


def checked(student: Description, variables: Variables) -> Variables:
    """`rounded`, unless that makes another student of it."""
    after, (rows, _) = rounded(variables), student.encoder.trial_rows()
    old, new = (softmax(student.logits(own, rows), axis=1) for own in (variables, after))
    if (difference := np.abs(new - old).max()) > _TOLERANCE:
        raise InputError(
            f"int8 weights move this student's probabilities by {difference:.2g} on random rows, "
            f"where {_TOLERANCE:g} is allowed, so nothing was written. If student.rounded() "
            "scores well enough on your own rows, export that."
        )
    return after


def _packed(weights: np.ndarray) -> Int8 | np.ndarray:
    weights = np.asarray(weights)
    if weights.ndim < 2 or weights.size < _FEWEST_WEIGHTS or weights.dtype != np.float32:
        return weights
    peaks = np.abs(weights).max(tuple(range(weights.ndim - 1)), keepdims=True)
    # With 16 bits to a scale, its product with a level is exact in float32.
    mantissas, exponents = np.frexp(peaks / _LARGEST)
    scales = np.ldexp(np.round(mantissas * 2**16), exponents - 16).clip(np.finfo(np.float32).tiny)
    return Int8(np.round(weights / scales).astype(np.int8), scales)
