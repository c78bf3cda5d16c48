"""The optimiser and the training budget, where the user leaves them to us."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import chex
import jax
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
    return optax.chain(optax.stateless(_clipped), optax.adam(learning_rate))


def _clipped(grads: optax.Updates, _: optax.Params | None) -> optax.Updates:
    """`optax.clip_by_global_norm`, but for the barrier.

    Without it, a GPU may compute the norm anew in each array's update, after minutes of compiling.
    """
    norm = jax.lax.optimization_barrier(optax.tree.norm(grads))
    return jax.tree.map(
        lambda x: jnp.where(norm < _CLIP_NORM, x, x / norm.astype(x.dtype) * _CLIP_NORM), grads
    )


class Training(NamedTuple):
    """How fast and how long a run trains. Each field is an argument of `sweep`."""

    learning_rate: float
    weight_decay: float = 0.0
    warmup: float = 0.0
    epochs: int | None = None
    steps: int | None = None
    batch_size: int | None = None

    def budget(self, epoch: int) -> int:
        """Steps to take, if a pass over the rows takes `epoch`: whichever limit comes first."""
        if self.epochs is None:
            return self.steps or max(_LEAST_STEPS, _LEAST_EPOCHS * epoch)
        return min(self.epochs * epoch, self.steps or self.epochs * epoch)


def build(
    optimizer: Optimizer,
    learning_rate: chex.Numeric,
    steps: chex.Numeric,
    weight_decay: chex.Numeric = 0.0,
    warmup: chex.Numeric = 0.0,
    step: chex.Numeric = 0,
) -> optax.GradientTransformation:
    """The optimiser for the update at `step`, of `steps` in all. A ready one is used as it is.

    Any other gets a rate that rises over the share `warmup` of the steps, and falls to zero along a
    cosine. Its weight decay is AdamW's, and keeps no state, so every checkpoint has the same form.
    """
    if isinstance(optimizer, optax.GradientTransformation):
        return optimizer

    def schedule(step: chex.Numeric) -> chex.Numeric:
        rise = jnp.minimum(1, (step + 1) / jnp.maximum(warmup * steps, 1))
        return rise * learning_rate * (1 + jnp.cos(jnp.pi * step / steps)) / 2

    inner = optax.with_extra_args_support(optimizer(schedule))

    def update(
        grads: optax.Updates, state: optax.OptState, params: optax.Params = None, **extra: object
    ) -> tuple[optax.Updates, optax.OptState]:
        def decayed(update: jax.Array, weight: jax.Array) -> jax.Array:
            # Biases and the scales of a normalisation are left alone.
            shrink = jnp.asarray(schedule(step) * weight_decay, update.dtype)
            return update - shrink * weight if weight.ndim > 1 else update

        updates, state = inner.update(grads, state, params, **extra)
        return jax.tree.map(decayed, updates, params), state

    return optax.GradientTransformationExtraArgs(inner.init, update)


def default_batch_size(rows: int) -> int:
    return 128 if rows >= _MANY_ROWS else 32
