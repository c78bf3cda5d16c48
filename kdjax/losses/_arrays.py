"""Shape checks, masking, and logarithms whose gradients survive exact zeros.

`jnp.where` passes a zero cotangent to the branch it drops, and zero times infinity is NaN.
So everything here replaces a dangerous input before the operation as well as after it.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def as_float(x: ArrayLike) -> Array:
    x = jnp.asarray(x)
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def check_shape(name: str, x: Array, expected: tuple[int, ...]) -> None:
    if x.shape != expected:
        raise ValueError(f"{name} has shape {x.shape}, but must have shape {expected}.")


def keep(x: Array, where: ArrayLike | None, batch: tuple[int, ...], fill: float = 0) -> Array:
    """`x` with its masked rows set to `fill`."""
    if where is None:
        return x
    where = jnp.asarray(where, bool)
    check_shape("where", where, batch)
    return jnp.where(jnp.expand_dims(where, range(where.ndim, x.ndim)), x, fill)


def per_row(setting: ArrayLike, batch: tuple[int, ...], where: ArrayLike | None = None) -> Array:
    """A setting, given once or for each row, in the batch's shape."""
    return keep(jnp.broadcast_to(as_float(setting), batch), where, batch, fill=1)


def logits_and_probs(
    student_logits: ArrayLike, teacher_probs: ArrayLike, where: ArrayLike | None
) -> tuple[Array, Array, tuple[int, ...]]:
    """The two arguments that most losses share, checked and masked, and the batch's shape."""
    logits, probs = as_float(student_logits), as_float(teacher_probs)
    check_shape("teacher_probs", probs, logits.shape)
    batch = logits.shape[:-1]
    return keep(logits, where, batch), keep(probs, where, batch), batch


def class_weights(labels: ArrayLike, like: Array, where: ArrayLike | None) -> Array:
    """Labels as rows of weights shaped like `like`; NaN for an index outside the classes."""
    labels, batch = jnp.asarray(labels), like.shape[:-1]
    if labels.shape == like.shape:
        return keep(labels.astype(like.dtype), where, batch)
    if labels.shape != batch or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise ValueError(
            f"labels must be integers of shape {batch} or class weights of shape {like.shape}, "
            f"not {labels.dtype} of shape {labels.shape}."
        )
    hit = jax.nn.one_hot(labels.astype(jnp.int32), like.shape[-1], dtype=bool)
    weights = jnp.where(hit.any(-1, keepdims=True), hit.astype(like.dtype), jnp.nan)
    return keep(weights, where, batch)


def log(probs: Array) -> Array:
    zero = probs == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, probs)))


def log_softmax(logits: Array, temperature: Array | None = None) -> Array:
    """Of `logits / temperature`, a temperature a row. A row that is all `-inf` stays so."""
    absent = jnp.isneginf(logits)
    scaled = jnp.where(absent, 0, logits)
    if temperature is not None:
        scaled = scaled / temperature[..., None]
    scaled = jnp.where(absent & ~absent.all(-1, keepdims=True), -jnp.inf, scaled)
    return jnp.where(absent, -jnp.inf, jax.nn.log_softmax(scaled))


def weigh(weight: Array, value: Array) -> Array:
    """`weight * value`, where no weight on an infinite value is 0."""
    return weight * jnp.where((weight == 0) & jnp.isinf(value), 0, value)


def cross_entropy(log_probs: Array, target: Array) -> Array:
    return -weigh(target, log_probs).sum(-1)
