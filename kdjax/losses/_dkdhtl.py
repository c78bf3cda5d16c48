"""Dynamic knowledge distillation for hypothesis transfer learning (Yu et al., 2020)."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kdjax.losses import _arrays as arrays


def soften(probs: ArrayLike, temperature: ArrayLike) -> Array:
    """`softmax(log(probs) / temperature)` (Eq. 6). Zeros stay zeros.

    Args:
        probs: `[..., C]`.
        temperature: T, a scalar or `[...]`.

    Returns:
        Probabilities, `[..., C]`.

    >>> from jax import jit
    >>> jit(soften)(jnp.array([0.9, 0.1, 0.0]), 2.0).round(2).tolist()
    [0.75, 0.25, 0.0]
    """
    probs = arrays.as_float(probs)
    temperature = arrays.per_row(temperature, probs.shape[:-1])
    return jnp.exp(arrays.log_softmax(arrays.log(probs), temperature))


def label_loss(
    student_logits: ArrayLike, labels: ArrayLike, *, where: ArrayLike | None = None
) -> Array:
    """Cross-entropy to the labels (Eq. 4).

    Args:
        student_logits: `[..., C]`.
        labels: Class indices `[...]`, or class weights `[..., C]`.
        where: The rows that count, `[...]`.

    Returns:
        The loss of each row, `[...]`.

    >>> from jax import jit
    >>> jit(label_loss)(jnp.array([0.0, -jnp.inf]), 0).item() == 0
    True
    """
    logits = arrays.as_float(student_logits)
    batch = logits.shape[:-1]
    log_probs = arrays.log_softmax(arrays.keep(logits, where, batch))
    return arrays.cross_entropy(log_probs, arrays.class_weights(labels, logits, where))


def consistency_score(
    teacher_probs: ArrayLike, labels: ArrayLike, *, where: ArrayLike | None = None
) -> Array:
    """`exp(-cross_entropy(labels, teacher_probs))` (Eq. 8): the teacher's mass on the label.

    Args:
        teacher_probs: `[..., C]`.
        labels: Class indices `[...]`, or class weights `[..., C]`.
        where: The rows that count, `[...]`.

    Returns:
        The score of each row, `[...]`.

    >>> from jax import jit
    >>> jit(consistency_score)(jnp.array([[0.5, 0.5], [1.0, 0.0]]), jnp.array([0, 1])).tolist()
    [0.5, 0.0]
    """
    probs = arrays.as_float(teacher_probs)
    batch = probs.shape[:-1]
    probs, weights = arrays.keep(probs, where, batch), arrays.class_weights(labels, probs, where)
    surprise = arrays.cross_entropy(jnp.log(jnp.where(probs == 0, 1, probs)), weights)
    possible = ~((probs == 0) & (weights > 0)).any(-1)
    return arrays.keep(jnp.exp(-surprise) * possible.astype(surprise.dtype), where, batch)


def dynamic_weights(score: ArrayLike, *, lam: ArrayLike, delta: ArrayLike) -> tuple[Array, Array]:
    """Weights of the label loss and the distillation loss (Eq. 9).

    The less the teacher agrees with the label, the more the label counts. The second weight can be
    negative if `lam + delta > 1`.

    Args:
        score: Each row's `consistency_score`, `[...]`.
        lam: The label's weight where the teacher is sure of it, a scalar or `[...]`.
        delta: How much more it weighs where the teacher rules it out, a scalar or `[...]`.

    Returns:
        `alpha = lam + delta * (1 - score)` and `beta = 1 - alpha`, each `[...]`.

    >>> alpha, beta = dynamic_weights(0.75, lam=0.25, delta=0.5)
    >>> float(alpha), float(beta)
    (0.375, 0.625)
    """
    score, lam, delta = map(arrays.as_float, (score, lam, delta))
    alpha = lam + delta * (1 - score)
    return alpha, 1 - alpha


def distillation_loss(
    student_logits: ArrayLike,
    teacher_probs: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    scale_by_t2: ArrayLike = False,
    where: ArrayLike | None = None,
) -> Array:
    """Cross-entropy from the softened teacher to the softened student (Eq. 7).

    The paper has no T² factor. `scale_by_t2` adds it, as in Hinton et al. (2015). A teacher's row
    of all zeros gives 0.

    Args:
        student_logits: `[..., C]`.
        teacher_probs: `[..., C]`.
        temperature: T, a scalar or `[...]`.
        scale_by_t2: Whether to multiply the distillation loss by T², a scalar or `[...]`.
        where: The rows that count, `[...]`.

    Returns:
        The loss of each row, `[...]`.

    >>> from jax import jit
    >>> logits, probs = jnp.array([2.0, 0.5, -1.0]), jnp.array([0.7, 0.2, 0.1])
    >>> round(jit(distillation_loss)(logits, probs, temperature=2.0).item(), 4)
    1.034
    """
    logits, probs, batch = arrays.checked_pair(student_logits, teacher_probs, where)
    temperature = arrays.per_row(temperature, batch, where)
    loss = arrays.cross_entropy(arrays.log_softmax(logits, temperature), soften(probs, temperature))
    return jnp.where(scale_by_t2, temperature**2, 1) * loss


def dynamic_kd_loss(
    student_logits: ArrayLike,
    teacher_probs: ArrayLike,
    labels: ArrayLike,
    *,
    lam: ArrayLike,
    delta: ArrayLike,
    temperature: ArrayLike,
    scale_by_t2: ArrayLike = False,
    where: ArrayLike | None = None,
) -> Array:
    """`alpha * label_loss + beta * distillation_loss`, weighted row by row (Eq. 3).

    Args:
        student_logits: `[..., C]`.
        teacher_probs: `[..., C]`.
        labels: Class indices `[...]`, or class weights `[..., C]`.
        lam: The label's weight where the teacher is sure of it, a scalar or `[...]`.
        delta: How much more it weighs where the teacher rules it out, a scalar or `[...]`.
        temperature: T, a scalar or `[...]`.
        scale_by_t2: Whether to multiply the distillation loss by T², a scalar or `[...]`.
        where: The rows that count, `[...]`.

    Returns:
        The loss of each row, `[...]`.

    >>> from jax import jit
    >>> logits, probs = jnp.array([2.0, 0.5, -1.0]), jnp.array([0.7, 0.2, 0.1])
    >>> round(jit(dynamic_kd_loss)(logits, probs, 0, lam=0.1, delta=0.9, temperature=2.0).item(), 4)
    0.7407
    """
    soft = distillation_loss(
        student_logits, teacher_probs, temperature=temperature, scale_by_t2=scale_by_t2, where=where
    )
    hard = label_loss(student_logits, labels, where=where)
    alpha, beta = dynamic_weights(
        consistency_score(teacher_probs, labels, where=where),
        lam=arrays.per_row(lam, soft.shape, where),
        delta=arrays.per_row(delta, soft.shape, where),
    )
    return arrays.weigh(alpha, hard) + arrays.weigh(beta, soft)
