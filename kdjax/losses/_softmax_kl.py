"""The KL divergence between two softmaxes, with its derivatives written out.

Automatic differentiation would keep more arrays of the logits' size. And `-inf` is handled by
clamping, since on a CPU a `where` keeps XLA from fusing the work around it into one pass.
"""

import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from kdjax.losses import _arrays as arrays


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def scaled_kl(
    axis_name: Hashable | None, p_logits: Array, q_logits: Array, temperature: Array
) -> Array:
    """`T² KL(softmax(p_logits / T) || softmax(q_logits / T))`, with a temperature a row.

    The classes may be divided among the devices along `axis_name`.
    """
    log_p, log_q = (_log_softmax(x, temperature, axis_name)[0] for x in (p_logits, q_logits))
    return temperature**2 * _total(jnp.exp(log_p) * _log_ratio(log_p, log_q), axis_name)


@functools.partial(scaled_kl.defjvp, symbolic_zeros=True)
def _scaled_kl_jvp(
    axis_name: Hashable | None, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    p_logits, q_logits, temperature = primals
    (log_p, p_mass), (log_q, _) = (
        _log_softmax(x, temperature, axis_name) for x in (p_logits, q_logits)
    )
    p, log_ratio = jnp.exp(log_p), _log_ratio(log_p, log_q)
    kl = _total(p * log_ratio, axis_name)

    p_slope = temperature[..., None] * p * (log_ratio - kl[..., None])
    q_slope = temperature[..., None] * (p_mass * jnp.exp(log_q) - p)
    # Both slopes sum to 0 over a row, so log-probabilities can stand for logits / T.
    through_logits = arrays.weigh(p_slope, log_p) + arrays.weigh(q_slope, log_q)
    t_slope = 2 * temperature * kl - _total(through_logits, axis_name)

    *d_logits, d_temperature = tangents
    changes = [
        _total(slope * tangent, axis_name)
        for slope, tangent in zip((p_slope, q_slope), d_logits, strict=True)
        if not isinstance(tangent, SymbolicZero)
    ]
    if not isinstance(d_temperature, SymbolicZero):
        changes.append(t_slope * d_temperature)
    return temperature**2 * kl, functools.reduce(jnp.add, changes)


def _total(x: Array, axis_name: Hashable | None) -> Array:
    return x.sum(-1) if axis_name is None else jax.lax.psum(x.sum(-1), axis_name)


def _log_softmax(
    logits: Array, temperature: Array, axis_name: Hashable | None
) -> tuple[Array, Array]:
    """Also returns each row's mass, which is 1, or 0 if the row is all `-inf`."""
    limits = jnp.finfo(logits.dtype)
    top = jax.lax.stop_gradient(logits).max(-1, keepdims=True)
    if axis_name is not None:
        top = jax.lax.pmax(top, axis_name)
    scaled = (logits - jnp.maximum(top, limits.min)) / temperature[..., None]
    norm = _total(jnp.exp(scaled), axis_name)[..., None]
    # The norm is at least 1 unless the row is empty, so `tiny` changes no other row.
    return scaled - jnp.log(norm + limits.tiny), jax.lax.stop_gradient(norm / (norm + limits.tiny))


def _log_ratio(log_p: Array, log_q: Array) -> Array:
    """`log_p - log_q`, but finite where p is 0."""
    limits = jnp.finfo(log_p.dtype)
    # This overflows to -inf wherever p is positive, so a class that q lacks still costs infinity.
    floor = limits.min * (1 + jnp.exp(jax.lax.stop_gradient(log_p)) / limits.tiny)
    return jnp.maximum(log_p, limits.min) - jnp.maximum(log_q, floor)
