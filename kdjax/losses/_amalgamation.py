"""Joining K teachers that know different classes."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kdjax.losses import _arrays as arrays
from kdjax.losses._dkdhtl import distillation_loss


def teacher_trust(trust_logits: ArrayLike) -> Array:
    """`softmax(sigmoid(trust_logits))` over teachers (Thadajarassiri et al., 2021, Eqs. 8-9).

    The sigmoid bounds the ratio of two trusts by e: of two teachers, one gets at most 0.73.

    Args:
        trust_logits: A score for each of K teachers, `[..., K]`.

    Returns:
        Weights that sum to 1, `[..., K]`.

    >>> round(jax.jit(teacher_trust)(jnp.array([-50.0, 50.0]))[1].item(), 4)
    0.7311
    """
    return jax.nn.softmax(jax.nn.sigmoid(arrays.as_float(trust_logits)))


def amalgamate(teacher_probs: ArrayLike, trust: ArrayLike) -> Array:
    """The sum of the teachers' probabilities, weighted by `trust` (ibid., Eq. 12).

    Args:
        teacher_probs: `[..., K, C]`, with zeros where a teacher does not know a class.
        trust: Each teacher's weight, `[..., K]`.

    Returns:
        Probabilities, `[..., C]`.

    >>> probs = jnp.array([[0.5, 0.5, 0.0], [0.0, 0.5, 0.5]])
    >>> amalgamate(probs, jnp.array([0.75, 0.25])).tolist()
    [0.375, 0.5, 0.125]
    """
    probs, trust = arrays.as_float(teacher_probs), arrays.as_float(trust)
    arrays.check_shape("trust", trust, probs.shape[:-1])
    return (trust[..., None] * probs).sum(-2)


def uhc_loss(
    student_logits: ArrayLike,
    teacher_probs: ArrayLike,
    class_mask: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
) -> Array:
    """Distils each teacher within its own classes, and sums (Vongkulbhisal et al., 2019).

    A teacher whose row is all zeros adds nothing. Teachers that share no class leave
    the student's mass between them undetermined.

    Args:
        student_logits: `[..., C]`.
        teacher_probs: `[..., K, C]`, with zeros where a teacher does not know a class.
        class_mask: The classes that each teacher knows, `[K, C]`.
        temperature: T, a scalar or `[...]`.
        where: The rows that count, `[...]`.

    Returns:
        The loss of each row, `[...]`.

    >>> probs = jnp.array([[0.8, 0.2, 0.0], [0.0, 0.25, 0.75]])
    >>> logits = jnp.log(jnp.array([0.5, 0.125, 0.375]))
    >>> round(jax.jit(uhc_loss)(logits, probs, probs > 0).item(), 4)
    1.0627
    """
    logits, probs = arrays.as_float(student_logits), arrays.as_float(teacher_probs)
    known, batch = jnp.asarray(class_mask, bool), logits.shape[:-1]
    arrays.check_shape("class_mask", known, (len(known), logits.shape[-1]))
    arrays.check_shape("teacher_probs", probs, batch + known.shape)
    known = jnp.broadcast_to(known, probs.shape)
    return distillation_loss(
        jnp.where(known, arrays.keep(logits, where, batch)[..., None, :], -jnp.inf),
        jnp.where(known, arrays.keep(probs, where, batch), 0),
        temperature=arrays.per_row(temperature, batch, where)[..., None],
    ).sum(-1)
