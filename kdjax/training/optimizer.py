"""The optimiser and the training budget, where the user leaves them to us."""

import math
from collections.abc import Callable
from typing import TypeAlias

import chex
import jax.numpy as jnp
import optax

Optimizer: TypeAlias = (
    optax.GradientTransformation | Callable[[optax.Schedule], optax.GradientTransformation]
)

_CLIP_NORM = 5.0
_LEAST_STEPS = 1500
_LEAST_EPOCHS = 20
_MANY_ROWS = 10_000


def clipped_adam(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(_CLIP_NORM), optax.adam(learning_rate))


def build(
    optimizer: Optimizer, learning_rate: chex.Numeric, steps: chex.Numeric
) -> optax.GradientTransformation:
    """A ready optimiser as it is; any other with a cosine decay from `learning_rate` to zero."""
    if isinstance(optimizer, optax.GradientTransformation):
        return optimizer
    return optimizer(lambda step: learning_rate * (1 + jnp.cos(jnp.pi * step / steps)) / 2)


def default_batch_size(rows: int) -> int:
    return 128 if rows >= _MANY_ROWS else 32


def budget(rows: int, batch_size: int, epochs: int | None, steps: int | None) -> int:
    """Steps to take: `epochs` or `steps`, whichever ends first."""
    epoch = math.ceil(rows / batch_size)
    if epochs is None:
        return steps or max(_LEAST_STEPS, _LEAST_EPOCHS * epoch)
    return min(epochs * epoch, steps or epochs * epoch)
