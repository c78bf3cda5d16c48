"""The optimiser, its learning rate and the training budget."""

import functools
import inspect
import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, TypeAlias

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from kdjax.errors import InputError
from kdjax.training.schedules import SHAPES, Schedule, Shape

#: A ready one, or a function of the learning rate and perhaps of further arguments.
Optimizer: TypeAlias = optax.GradientTransformation | Callable[..., optax.GradientTransformation]
Arguments: TypeAlias = tuple[tuple[str, Hashable], ...]

_LEAST_STEPS = 1500
_LEAST_EPOCHS = 20
_MANY_ROWS = 10_000
_SPANS: dict[str, tuple[str, Callable[[float], bool]]] = {
    "b1": ("at least 0 and under 1", lambda x: 0 <= x < 1),
    "b2": ("at least 0 and under 1", lambda x: 0 <= x < 1),
    "eps": ("0 or more", lambda x: x >= 0),
    "clip_norm": ("over 0", lambda x: x > 0),
}


def clipped_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    clip_norm: float = 5.0,
) -> optax.GradientTransformation:
    def clipped(grads: optax.Updates, _: optax.Params | None) -> optax.Updates:
        """`optax.clip_by_global_norm`, but for the barrier.

        Without it, a GPU may compute the norm anew for each array, after minutes of compiling.
        """
        norm = jax.lax.optimization_barrier(optax.tree.norm(grads))
        return jax.tree.map(
            lambda x: jnp.where(norm < clip_norm, x, x / norm.astype(x.dtype) * clip_norm), grads
        )

    return optax.chain(optax.stateless(clipped), optax.adam(learning_rate, b1, b2, eps))


def as_optimizer(optimizer: Optimizer | str) -> Optimizer:
    """A name is that of one of optax's."""
    if isinstance(optimizer, str):
        name = optimizer.lower()
        found = getattr(optax, name, None) or getattr(optax.contrib, name, None)
        found = clipped_adam if name == clipped_adam.__name__ else found
        if inspect.isfunction(found) and not name.startswith("scale_by"):
            first = next(iter(inspect.signature(found).parameters), "")
            if first == "learning_rate":
                return found
    elif is_ready(optimizer) or callable(optimizer):
        return optimizer
    raise InputError(
        "optimizer must be the name of one of optax's, such as 'adamw', a function of the learning "
        f"rate, or a ready optimizer, not {optimizer!r}."
    )


def is_ready(optimizer: object) -> bool:
    """Whether it is used as it is, so that no learning rate reaches it."""
    return isinstance(optimizer, optax.GradientTransformation)


@functools.lru_cache
def arguments_of(optimizer: Optimizer) -> Mapping[str, object]:
    """Those after the learning rate, with their defaults."""
    if not callable(optimizer):
        return {}
    named = list(inspect.signature(optimizer).parameters.values())[1:]
    keywords = (one for one in named if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY))
    return {one.name: one.default for one in keywords if one.name not in Training._fields}


class Training(NamedTuple):
    """How a run trains. Each field is an argument of `sweep`, as are the `arguments`."""

    learning_rate: float
    weight_decay: float = 0.0
    warmup: float = 0.0
    epochs: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    schedule: str | Schedule = "cosine"
    ema: float | None = None
    optimizer: Optimizer = clipped_adam
    arguments: Arguments = ()

    @property
    def values(self) -> dict[str, object]:
        """Every setting, by name."""
        own = self._asdict()
        return own | dict(own.pop("arguments"))

    @property
    def traced_arguments(self) -> dict[str, float]:
        """Those in which runs may differ and yet share a compilation."""
        own = {name: x for name, x in self.arguments if isinstance(x, float)}
        others = tuple(pair for pair in self.arguments if pair[0] not in own)
        return own if own and _updates(self.optimizer, tuple(own), others) else {}

    @property
    def static_arguments(self) -> Arguments:
        traced = self.traced_arguments
        return tuple(pair for pair in self.arguments if pair[0] not in traced)

    def budget(self, epoch: int) -> int:
        """Steps to take, if a pass over the rows takes `epoch`: whichever limit comes first."""
        if self.epochs is None:
            return self.steps or max(_LEAST_STEPS, _LEAST_EPOCHS * epoch)
        return min(self.epochs * epoch, self.steps or self.epochs * epoch)


def checked_arguments(optimizer: Optimizer, given: Mapping[str, object]) -> Arguments:
    """Refuses those with which its first update would fail."""
    checked = {name: _checked(optimizer, name, given[name]) for name in sorted(given)}
    for name, value in checked.items():
        # A mask or a tuple may fit only the model's own parameters.
        is_number = isinstance(arguments_of(optimizer)[name], float)
        is_doubtful = value is None or isinstance(value, str) or (is_number and callable(value))
        if is_doubtful and not _updates(optimizer, (), ((name, value),)) and _updates(optimizer):
            kind = "a function" if callable(value) else repr(value)
            raise InputError(f"The optimizer does not work with {kind} for {name}.")
    return tuple(checked.items())


def _checked(optimizer: Optimizer, name: str, value: object) -> Hashable:
    """A number is a float, unless the default shows that it counts something."""
    default = arguments_of(optimizer)[name]
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if isinstance(default, float) and value is not None and not (is_number or callable(value)):
        raise InputError(f"{name} must be a number, not {value!r}.")
    if not isinstance(value, Hashable):
        raise InputError(f"{name} must be hashable, for jit: use a tuple for a list.")
    if isinstance(default, bool) and value not in (False, True):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    if not isinstance(value, numbers.Real) or not is_number or isinstance(default, int):
        return value
    number = float(value)
    span, allows = _SPANS.get(name, ("a number", lambda x: not np.isnan(x)))
    if not allows(number):
        raise InputError(f"{name} must be {span}, not {value!r}.")
    return number if isinstance(default, float) or not isinstance(value, int) else value


@functools.lru_cache
def _updates(optimizer: Optimizer, traced: tuple[str, ...] = (), others: Arguments = ()) -> bool:
    """Whether it takes a step with tracers for the arguments `traced`, and with these `others`."""

    def update(numbers: Mapping[str, chex.Numeric], params: optax.Params) -> optax.Updates:
        built = build(optimizer, rate(0.1, 1), dict(others) | dict(numbers))
        return built.update(params, built.init(params), params, value=0.0)[0]

    try:
        jax.eval_shape(update, dict.fromkeys(traced, np.float32(0)), np.ones((2, 2), np.float32))
    except Exception:  # Its code may also need a number's value, or the model's own parameters.
        return False
    return True


def rate(
    learning_rate: chex.Numeric,
    steps: chex.Numeric,
    warmup: chex.Numeric = 0.0,
    shape: Shape = SHAPES["cosine"],
) -> optax.Schedule:
    """It has the `shape`, and rises to it over the share `warmup` of the steps."""

    def schedule(step: chex.Numeric) -> chex.Numeric:
        rise = jnp.minimum(1, (step + 1) / jnp.maximum(warmup * steps, 1))
        return rise * learning_rate * shape(step, steps)

    return schedule


def build(
    optimizer: Optimizer,
    schedule: optax.Schedule,
    arguments: Mapping[str, object],
    weight_decay: chex.Numeric = 0.0,
    step: chex.Numeric = 0,
) -> optax.GradientTransformation:
    """The optimiser for the update at `step`. A ready one is used as it is.

    The weight decay is AdamW's, and keeps no state, so every checkpoint has the same form.
    """
    if isinstance(optimizer, optax.GradientTransformation):
        return optimizer
    inner = optax.with_extra_args_support(optimizer(schedule, **arguments))

    def update(
        grads: optax.Updates, state: optax.OptState, params: optax.Params = None, **extra: object
    ) -> tuple[optax.Updates, optax.OptState]:
        def decayed(update: jax.Array, weight: jax.Array) -> jax.Array:
            # Biases and the scales of a normalisation are left alone.
            shrink = jnp.asarray(schedule(step) * weight_decay, update.dtype)
            return update - shrink * weight if weight.ndim > 1 else update

        updates, stepped = inner.update(grads, state, params, **extra)
        # A traced argument is float32, and would widen the moments of narrower weights.
        return jax.tree.map(decayed, updates, params), jax.tree.map(_typed_as, state, stepped)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _typed_as(old: jax.Array, new: jax.Array) -> jax.Array:
    return jnp.asarray(new, jnp.result_type(old))


def default_batch_size(rows: int) -> int:
    return 128 if rows >= _MANY_ROWS else 32
