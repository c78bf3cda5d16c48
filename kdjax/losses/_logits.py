"""Losses for a teacher that gives logits, or the log-probabilities of its top classes."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kdjax.losses import _arrays as arrays
from kdjax.losses._softmax_kl import scaled_kl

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
    return arrays.keep(
        scaled_kl(None, p, q, arrays.per_row(temperature, batch, where)), where, batch
    )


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
    `(1 - β) KL(q || p)`. So β = 0 gives `logit_kl_loss`, and β = 1 its reverse.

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
    log_p, log_q = (_softened(x, temperature) for x in (teacher, student))
    log_m = _log_add(arrays.log(beta)[..., None] + log_p, arrays.log(1 - beta)[..., None] + log_q)
    forward = arrays.weigh(jnp.where(beta == 0, 1, beta), arrays.relative_entropy(log_p, log_m))
    backward = arrays.weigh(
        jnp.where(beta == 1, 1, 1 - beta), arrays.relative_entropy(log_q, log_m)
    )
    return arrays.keep(temperature**2 * (forward + backward), where, batch)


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
    padding. A class that is listed twice counts once, at its larger value. If the entries sum to 1
    but for rounding, or to more, they are scaled to sum to 1 and the rest gets nothing.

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
    ids, batch = jnp.asarray(ids), logits.shape[:-1]
    if not jnp.issubdtype(ids.dtype, jnp.integer) or ids.ndim == 0 or ids.shape[:-1] != batch:
        raise ValueError(
            f"ids must be integers of shape {batch} + (k,), not {ids.dtype} of shape {ids.shape}."
        )
    arrays.check_shape("teacher_log_probs", log_probs, ids.shape)
    rows = jnp.vectorize(_top_k_kl, signature="(c),(k),(k)->()")
    loss = arrays.sharded_automatically(
        rows,
        arrays.keep(logits, where, batch),
        arrays.keep(ids.astype(jnp.int32), where, batch, fill=-1),
        log_probs,
    )
    return arrays.keep(loss, where, batch)


@jax.jit
def _top_k_kl(logits: Array, ids: Array, log_probs: Array) -> Array:
    """The loss of one row."""
    order = jnp.lexsort((-log_probs, ids))
    ids, log_probs = ids[order], log_probs[order]
    repeated = (jnp.diff(ids, prepend=-1) == 0) & ~jnp.isnan(log_probs)
    listed = (ids >= 0) & ~(log_probs < _LEAST_LOG_PROB) & ~repeated
    ids = jnp.where(listed, ids, len(logits))  # out of bounds, so neither read nor written

    teacher = jnp.where(listed, log_probs, -jnp.inf)
    student = jnp.where(listed, logits.at[ids].get(mode="fill", fill_value=jnp.nan), -jnp.inf)
    # Summed directly: 1 minus the listed classes' mass would round to 0 for a confident student.
    unlisted = jnp.ones(len(logits), bool).at[ids].set(False, mode="drop")
    student_rest = arrays.log_mass(logits, unlisted)

    teacher_rest = -jnp.expm1(arrays.log_mass(teacher, listed))
    # Where the student has no rest, the least rounding error would make the loss infinite.
    rounding = jnp.where(jnp.isneginf(student_rest), _COARSE_ROUNDING, arrays.rounding(teacher))
    teacher_rest = arrays.log(jnp.where(teacher_rest <= rounding, 0, teacher_rest))
    return arrays.divergence(jnp.append(teacher, teacher_rest), jnp.append(student, student_rest))


def _softened(logits: Array, temperature: Array) -> Array:
    """`log_softmax(logits / T)`, for logits that may be masked with the lowest finite float."""
    # Such a logit would overflow when divided by T, or in the gradient of that division.
    masked = logits < -jnp.sqrt(jnp.finfo(logits.dtype).max)
    return arrays.log_softmax(jnp.where(masked, -jnp.inf, logits), temperature)


def _log_add(a: Array, b: Array) -> Array:
    neither = jnp.isneginf(a) & jnp.isneginf(b)
    total = jnp.logaddexp(jnp.where(neither, 0, a), jnp.where(neither, 0, b))
    return jnp.where(neither, -jnp.inf, total)
