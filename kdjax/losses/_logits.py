"""Losses for a teacher that gives logits, or the log-probabilities of its top classes."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kdjax.losses import _arrays as arrays
from kdjax.losses import _softmax as softmax

#: How much of a complete answer's mass may be lost to half precision, or to printing few digits.
_COARSE_ROUNDING = 0.01
#: A probability below this logarithm is 0 even in float64. APIs write -9999 for "not listed".
_LEAST_LOG_PROB = -750


def logit_kl_loss(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    reverse: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """`T² KL(p || q)`, for the teacher's softened p and the student's q (Hinton et al., 2015).

    It needs no probabilities, which underflow in half precision over a large vocabulary.
    A teacher's row of all `-inf` gives 0 forward, and infinity in reverse.
    Source: https://arxiv.org/abs/1503.02531

    Args:
        student_logits: `[..., C]`.
        teacher_logits: `[..., C]`. Log-probabilities are logits too.
        temperature: T, a scalar or `[...]`.
        reverse: Whether to give `T² KL(q || p)`. It cannot be traced.
        where: The rows that count, `[...]`.

    Returns:
        The loss of each row, `[...]`.

    >>> round(jax.jit(logit_kl_loss)(jnp.zeros(2), jnp.array([0.0, -jnp.inf])).item(), 4)
    0.6931
    """
    student, teacher, batch = arrays.checked_pair(
        student_logits, teacher_logits, where, "teacher_logits"
    )
    p, q = (student, teacher) if reverse else (teacher, student)
    loss = softmax.scaled_kl(None, p, q, arrays.per_row(temperature, batch, where))
    return arrays.keep(loss, where, batch)


def js_loss(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    beta: ArrayLike = 0.5,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
) -> Array:
    """`T² (β KL(p || m) + (1 - β) KL(q || m))` with `m = β p + (1 - β) q` (Agarwal et al., 2024).

    This is GKD's generalised Jensen-Shannon divergence between the teacher's softened p and the
    student's q. The formula vanishes at both ends of β, like `β KL(p || q)` and
    `(1 - β) KL(q || p)`. So β = 0 gives `logit_kl_loss`, and β = 1 its reverse, and the loss
    jumps at those two values. Between them it is finite, even if p and q share no class.
    Source: https://arxiv.org/abs/2306.13649

    Args:
        student_logits: `[..., C]`.
        teacher_logits: `[..., C]`.
        beta: The teacher's share of the mixture, a scalar or `[...]`. Outside [0, 1] it gives NaN.
        temperature: T, a scalar or `[...]`.
        where: The rows that count, `[...]`.

    Returns:
        The loss of each row, `[...]`.

    >>> student, teacher = jnp.array([0.0, -jnp.inf]), jnp.array([-jnp.inf, 0.0])
    >>> round(jax.jit(js_loss)(student, teacher).item(), 4)
    0.6931
    """
    student, teacher, batch = arrays.checked_pair(
        student_logits, teacher_logits, where, "teacher_logits"
    )
    beta, temperature = (arrays.per_row(x, batch, where) for x in (beta, temperature))
    return arrays.keep(softmax.scaled_js(None, teacher, student, temperature, beta), where, batch)


def top_k_kl_loss(
    student_logits: ArrayLike,
    ids: ArrayLike,
    teacher_log_probs: ArrayLike,
    *,
    where: ArrayLike | None = None,
) -> Array:
    """`KL(teacher || student)` over the teacher's k classes, and one class for all the rest.

    It is a lower bound on the KL over every class, and is 0 when the student equals the teacher.
    An entry with a negative id, or a log-probability below -750, such as -9999 or `-inf`, is
    padding. A class that is listed twice counts once, at its larger value. If the entries sum to
    more than 1, or to within 1e-6 of it, they are scaled to sum to 1 and the rest gets nothing. If
    the student has no class outside the list, a shortfall of up to 1% is also taken for rounding.
    A row with nothing listed gives 0. There is no temperature, because softening would need the
    probabilities that were not listed.

    Args:
        student_logits: `[..., C]`.
        ids: The listed classes, integers `[..., k]` in any order. An id of C or more gives NaN.
        teacher_log_probs: Their log-probabilities among all C classes, `[..., k]`.
        where: The rows that count, `[...]`.

    Returns:
        The loss of each row, `[...]`.

    >>> ids, log_probs = jnp.array([2, -1]), jnp.log(jnp.array([0.5, 0.0]))
    >>> round(top_k_kl_loss(jnp.zeros(4), ids, log_probs).item(), 4)
    0.1438
    """
    logits, log_probs = arrays.as_floats(student_logits, teacher_log_probs)
    batch = logits.shape[:-1]
    ids, log_probs = checked_targets(ids, log_probs, where, batch)
    logits = arrays.keep(logits, where, batch)
    whole = functools.partial(top_k_kl, axis_name=None)
    loss = arrays.sharded_automatically(whole, ids, log_probs, logits, rows=logits)
    return arrays.keep(loss, where, batch)


def checked_targets(
    ids: ArrayLike, log_probs: ArrayLike, where: ArrayLike | None, batch: tuple[int, ...]
) -> tuple[Array, Array]:
    """A teacher's ids and log-probabilities, with nothing listed in the rows that are masked."""
    ids, log_probs = jnp.asarray(ids), arrays.as_float(log_probs)
    if not jnp.issubdtype(ids.dtype, jnp.integer) or ids.ndim == 0 or ids.shape[:-1] != batch:
        raise ValueError(
            f"ids must be integers of shape {batch} + (k,), not {ids.dtype} of shape {ids.shape}."
        )
    arrays.check_shape("teacher_log_probs", log_probs, ids.shape)
    return arrays.keep(ids.astype(jnp.int32), where, batch, fill=-1), log_probs


@functools.partial(jax.jit, static_argnames="axis_name")
def top_k_kl(ids: Array, log_probs: Array, logits: Array, axis_name: softmax.AxisName) -> Array:
    """`top_k_kl_loss` of checked arguments, whose classes may be divided along `axis_name`."""
    ids, negated = jax.lax.sort((ids, -log_probs), num_keys=2)
    log_probs = -negated
    repeated = (jnp.diff(ids, prepend=-1) == 0) & ~jnp.isnan(log_probs)
    listed = (ids >= 0) & ~(log_probs < _LEAST_LOG_PROB) & ~repeated
    teacher = jnp.where(listed, log_probs, -jnp.inf)
    student, student_rest = softmax.listed_and_rest(axis_name, logits, jnp.where(listed, ids, -1))

    teacher_rest = -jnp.expm1(arrays.log_mass(teacher, listed))
    # Where the student has no rest, the least rounding error would make the loss infinite.
    rounding = jnp.where(jnp.isneginf(student_rest), _COARSE_ROUNDING, arrays.rounding(teacher))
    teacher_rest = arrays.log(jnp.where(teacher_rest <= rounding, 0, teacher_rest))
    return arrays.divergence(
        jnp.append(teacher, teacher_rest[..., None], -1).astype(student.dtype),
        jnp.append(student, student_rest[..., None], -1),
    )
