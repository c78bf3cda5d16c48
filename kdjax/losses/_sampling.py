"""Sparse targets that are drawn from a teacher."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kdjax.losses import _arrays as arrays

#: The vocabulary may be divided among any number of devices that divides this, and no logit moves.
_SHARDS = 3 * 256


def sample_targets(
    key: Array, teacher_logits: ArrayLike, k: int, *, where: ArrayLike | None = None
) -> tuple[Array, Array]:
    """Draws k classes a row from the teacher, as targets for the top-k losses.

    A class that is drawn n times is listed once, with the probability n / k. So the expected
    gradient of `top_k_kl_loss` is that of the KL over all classes, which is not true of the top k
    (Anshumann et al., 2025, https://arxiv.org/abs/2503.16870). The expected loss is higher than
    that KL, by an amount that does not depend on the student.

    Args:
        key: A random key.
        teacher_logits: `[..., C]`, after any soft cap or temperature.
        k: How many draws to make, with replacement. It cannot be traced.
        where: The rows that count, `[...]`. The others are all padding, as is a row of `-inf`.

    Returns:
        Ids and their log-probabilities, both `[..., k]`, the most often drawn first. They are
        padded with -1 and `-inf`, and have no gradient. A row with a NaN logit gives NaN.

    >>> ids, log_probs = sample_targets(jax.random.key(0), jnp.array([-jnp.inf, 3.0]), 2)
    >>> ids.tolist(), log_probs.tolist()
    ([1, -1], [0.0, -inf])
    """
    logits = jnp.asarray(teacher_logits)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"teacher_logits must have shape [..., C], not {logits.shape}.")
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}.")
    logits = arrays.keep(arrays.as_float(logits), where, logits.shape[:-1], fill=-jnp.inf)
    sample = functools.partial(_sample, k=k)
    return arrays.sharded_automatically(sample, key, jax.lax.stop_gradient(logits), rows=logits)


@functools.partial(jax.jit, static_argnames="k")
def _sample(key: Array, logits: Array, k: int) -> tuple[Array, Array]:
    ids = jnp.sort(_draw(key, logits, k))
    first = (jnp.diff(ids, prepend=-1) > 0) & ~jnp.isneginf(logits).all(-1, keepdims=True)
    counts = jnp.where(first, (ids[..., None] == ids[..., None, :]).sum(-1), 0)
    negated, ids = jax.lax.sort((-counts, jnp.where(first, ids, -1)))
    log_probs = jnp.log(-negated.astype(logits.dtype) / k)
    return ids, jnp.where((logits < jnp.inf).all(-1, keepdims=True), log_probs, jnp.nan)


def _draw(key: Array, logits: Array, k: int) -> Array:
    """Draws one of about √C blocks of classes, and then a class within it.

    One step would take k × C random numbers. A cumulative sum would gather a sharded vocabulary,
    and its rounding could pick a class of probability 0.
    """
    *batch, classes = logits.shape
    shards = math.gcd(classes, _SHARDS)
    length = classes // shards
    count = math.ceil(math.sqrt(classes) / shards)
    size = math.ceil(length / count)
    padding = [(0, 0)] * logits.ndim + [(0, count * size - length)]
    blocks = jnp.pad(logits.reshape(*batch, shards, length), padding, constant_values=-jnp.inf)
    blocks = blocks.reshape(*batch, shards * count, size)

    first, second = jax.random.split(key)
    masses = jax.nn.logsumexp(blocks, -1)[..., None, :]
    block = jax.random.categorical(first, masses, shape=(*batch, k))
    place = jax.random.categorical(second, jnp.take_along_axis(blocks, block[..., None], -2))
    return (block // count * length + block % count * size + place).astype(jnp.int32)
