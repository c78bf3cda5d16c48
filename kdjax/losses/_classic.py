"""Losses from the wider literature, in the form that a teacher's probabilities allow.

As in their papers, and unlike `distillation_loss`, each is scaled by T².
"""

import chex
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kdjax.losses import _arrays as arrays
from kdjax.losses._dkdhtl import soften


def kl_loss(
    student_logits: ArrayLike,
    teacher_probs: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
) -> Array:
    """`T² KL(softened teacher || softened student)` (Hinton et al., 2015).

    A teacher's row of all zeros gives 0.
    Source: https://arxiv.org/abs/1503.02531

    Args:
        student_logits: `[..., C]`.
        teacher_probs: `[..., C]`.
        temperature: T, a scalar or `[...]`.
        where: The rows that count, `[...]`.

    Returns:
        The loss of each row, `[...]`.

    >>> from jax import jit
    >>> round(jit(kl_loss)(jnp.zeros(2), jnp.array([1.0, 0.0])).item(), 4)
    0.6931
    """
    logits, probs, batch = arrays.checked_pair(student_logits, teacher_probs, where)
    temperature = arrays.per_row(temperature, batch, where)
    return temperature**2 * arrays.divergence(arrays.log(probs), logits, temperature)


def decoupled_kd_loss(
    student_logits: ArrayLike,
    teacher_probs: ArrayLike,
    labels: ArrayLike,
    *,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 8.0,
    temperature: ArrayLike = 4.0,
    where: ArrayLike | None = None,
) -> Array:
    """`T² (alpha KL(label or not) + beta KL(among the other classes))` (Zhao et al., 2022).

    The second term is 0 with two classes, and is taken as 0 where the teacher gives the other
    classes nothing. Of a row of class weights, the heaviest class is the label.
    Source: https://arxiv.org/abs/2203.08679

    Args:
        student_logits: `[..., C]`.
        teacher_probs: `[..., C]`.
        labels: Class indices `[...]`, or class weights `[..., C]`.
        alpha: The weight of the first term, a scalar or `[...]`.
        beta: The weight of the second term, a scalar or `[...]`.
        temperature: T, a scalar or `[...]`.
        where: The rows that count, `[...]`.

    Returns:
        The loss of each row, `[...]`.

    >>> from jax import jit
    >>> round(jit(decoupled_kd_loss)(jnp.zeros(4), jnp.eye(4)[0], 0, temperature=1).item(), 4)
    1.3863
    """
    logits, probs, batch = arrays.checked_pair(student_logits, teacher_probs, where)
    alpha, beta, temperature = (arrays.per_row(x, batch, where) for x in (alpha, beta, temperature))
    weights = arrays.class_weights(labels, logits, where)
    is_label = weights.argmax(-1, keepdims=True) == jnp.broadcast_to(
        jnp.arange(logits.shape[-1]), logits.shape
    )
    pair = [arrays.log_softmax(x, temperature) for x in (arrays.log(probs), logits)]
    others = [jnp.where(is_label, -jnp.inf, x) for x in pair]
    binary = [
        jnp.stack([arrays.log_mass(x, is_label), arrays.log_mass(x, ~is_label)], -1) for x in pair
    ]
    loss = arrays.weigh(alpha, arrays.divergence(*binary)) + arrays.weigh(
        beta, arrays.divergence(*others)
    )
    return jnp.where(jnp.isnan(weights).any(-1), jnp.nan, temperature**2 * loss)


def dist_loss(
    student_logits: ArrayLike,
    teacher_probs: ArrayLike,
    *,
    beta: ArrayLike = 1.0,
    gamma: ArrayLike = 1.0,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
) -> Array:
    """`T² (beta (1 - a row's correlation) + gamma (1 - a class's))`: DIST (Huang et al., 2022).

    The second term correlates each class over all unmasked rows, averages the classes, and is
    added to every row. So it depends on the batch. The correlation of a constant is taken as 0,
    and that of two classes is ±1, which has no gradient.
    Source: https://arxiv.org/abs/2205.10536

    Args:
        student_logits: `[..., C]`.
        teacher_probs: `[..., C]`.
        beta: The weight of the rows' term, a scalar or `[...]`.
        gamma: The weight of the classes' term, a scalar or `[...]`.
        temperature: T, a scalar or `[...]`.
        where: The rows that count, `[...]`.

    Returns:
        The loss of each row, `[...]`.

    >>> from jax import jit
    >>> probs = jnp.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]])
    >>> bool((abs(jit(dist_loss)(jnp.log(probs), probs)) < 1e-4).all())
    True
    """
    logits, probs, batch = arrays.checked_pair(student_logits, teacher_probs, where)
    beta, gamma, temperature = (arrays.per_row(x, batch, where) for x in (beta, gamma, temperature))
    pair = jnp.exp(arrays.log_softmax(logits, temperature)), soften(probs, temperature)
    counted = arrays.keep(jnp.ones_like(probs), where, batch) > 0

    def correlation(axes: tuple[int, ...]) -> Array:
        student, teacher = (_z_scores(x, counted, axes) for x in pair)
        return (student * teacher).sum(axes) / jnp.maximum(counted.sum(axes, logits.dtype), 1)

    of_rows, of_classes = correlation((-1,)), correlation(tuple(range(len(batch)))).mean()
    loss = temperature**2 * (beta * (1 - of_rows) + gamma * (1 - of_classes))
    return arrays.keep(loss, where, batch)


def standardised_kd_loss(
    student_logits: ArrayLike,
    teacher_probs: ArrayLike,
    *,
    temperature: ArrayLike = 2.0,
    where: ArrayLike | None = None,
) -> Array:
    """`kl_loss` after each side's logits are z-scored (Sun et al., 2024).

    A zero probability has no logit, so both sides leave its class out, and a one-hot row gives 0.
    Two classes always score ±1, which has no gradient. The deviation divides by C, as in the paper.
    Source: https://arxiv.org/abs/2403.01427

    Args:
        student_logits: `[..., C]`.
        teacher_probs: `[..., C]`.
        temperature: T, a scalar or `[...]`.
        where: The rows that count, `[...]`.

    Returns:
        The loss of each row, `[...]`.

    >>> from jax import jit
    >>> probs = jnp.array([0.7, 0.2, 0.1])
    >>> abs(jit(standardised_kd_loss)(5 * jnp.log(probs) + 3, probs).item()) < 1e-5
    True
    """
    logits, probs, batch = arrays.checked_pair(student_logits, teacher_probs, where)
    temperature, counted = arrays.per_row(temperature, batch, where), probs != 0
    teacher, student = (
        jnp.where(counted, _z_scores(x, counted, (-1,)), -jnp.inf)
        for x in (arrays.log(probs), logits)
    )
    return temperature**2 * arrays.divergence(teacher, student, temperature)


def top_k_smooth(probs: ArrayLike, k: ArrayLike) -> Array:
    """Keeps the `k` largest probabilities, and spreads the rest evenly: DINE (Liang et al., 2022).

    The rest is all that the kept classes leave of 1, so a row may be a top-k answer already, with
    zeros for its unlisted classes. A zero is never kept, and a row of zeros stays so. Of equal
    probabilities, the first is kept.

    Args:
        probs: `[..., C]`.
        k: How many to keep, a scalar or `[...]`.

    Returns:
        Probabilities, `[..., C]`.

    >>> from jax import jit
    >>> jit(top_k_smooth)(jnp.array([0.5, 0.375, 0.125]), 1).tolist()
    [0.5, 0.25, 0.25]
    >>> jit(top_k_smooth)(jnp.array([0.5, 0.25, 0.0, 0.0]), 2).tolist()
    [0.5, 0.25, 0.125, 0.125]
    """
    probs = arrays.as_float(probs)
    rank = jnp.argsort(jnp.argsort(-probs, axis=-1), axis=-1).astype(probs.dtype)
    rest = (rank >= arrays.per_row(k, probs.shape[:-1])[..., None]) | (probs == 0)
    missing = 1 - probs.sum(-1, keepdims=True)
    # Spreading a rounding error would put a floor under the zeros of a complete row.
    missing = jnp.where((missing > arrays.rounding(probs)) & (missing < 1), missing, 0)
    share = missing / jnp.maximum(rest.sum(-1, probs.dtype, keepdims=True), 1)
    return jnp.where(rest, _mean(probs, rest, (-1,)) + share, probs)


def _mean(x: Array, counted: Array, axes: tuple[int, ...]) -> Array:
    chex.assert_equal_shape([x, counted])
    count = counted.sum(axes, x.dtype, keepdims=True)
    return jnp.where(counted, x, 0).sum(axes, keepdims=True) / jnp.maximum(count, 1)


def _z_scores(x: Array, counted: Array, axes: tuple[int, ...]) -> Array:
    """Over the `counted` entries. The others, and values constant but for rounding, give 0."""
    x = jnp.where(counted, x, 0)
    centred = jnp.where(counted, x - _mean(x, counted, axes), 0)
    variance = _mean(centred**2, counted, axes)
    constant = variance <= 1e-12 * _mean(x**2, counted, axes) + 1e-24
    return jnp.where(constant, 0, centred / jnp.sqrt(jnp.where(constant, 1, variance)))
