"""Divergences between softmaxes, with their derivatives written out.

Automatic differentiation would keep more arrays of the logits' size. And `-inf` is handled by
clamping, since on a CPU a `where` keeps XLA from fusing the work around it into one pass.

The classes may be divided among the devices along `axis_name`. A setting has a value for each row.
"""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from kdjax.losses import _arrays as arrays

AxisName = Hashable | None

#: Marks the few numbers a row that are worth keeping when the logits are computed again.
ROW_STATISTICS = "kdjax row statistics"


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def scaled_kl(axis_name: AxisName, p_logits: Array, q_logits: Array, temperature: Array) -> Array:
    """`T² KL(softmax(p_logits / T) || softmax(q_logits / T))`."""
    log_p, log_q = (_log_softmax(x, temperature, axis_name)[0] for x in (p_logits, q_logits))
    return temperature**2 * _kl_and_slope(log_p, log_q, axis_name)[0]


@functools.partial(scaled_kl.defjvp, symbolic_zeros=True)
def _scaled_kl_jvp(
    axis_name: AxisName, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    p_logits, q_logits, temperature = primals
    log_p, p_mass = _log_softmax(p_logits, temperature, axis_name)
    log_q, _ = _log_softmax(q_logits, temperature, axis_name)
    kl, p_slope = _kl_and_slope(log_p, log_q, axis_name)
    q_slope = p_mass * jnp.exp(log_q) - jnp.exp(log_p)
    change = _change(kl, (log_p, log_q), (p_slope, q_slope), temperature, tangents, axis_name)
    return temperature**2 * kl, change


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def scaled_js(
    axis_name: AxisName, p_logits: Array, q_logits: Array, temperature: Array, beta: Array
) -> Array:
    """`js_loss`, for the teacher's `p_logits`."""
    log_p, log_q = (_log_softmax(x, temperature, axis_name)[0] for x in (p_logits, q_logits))
    return temperature**2 * _js_and_slopes(log_p, log_q, beta, axis_name)[0]


@functools.partial(scaled_js.defjvp, symbolic_zeros=True)
def _scaled_js_jvp(
    axis_name: AxisName, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    p_logits, q_logits, temperature, beta = primals
    log_p, p_mass = _log_softmax(p_logits, temperature, axis_name)
    log_q, q_mass = _log_softmax(q_logits, temperature, axis_name)
    js, p_slope, q_slope, beta_slope = _js_and_slopes(log_p, log_q, beta, axis_name)
    # The slope through the mixture cancels, except at the ends, where the loss is a plain KL.
    gap = p_mass * jnp.exp(log_q) - q_mass * jnp.exp(log_p)
    p_slope -= (beta == 1).astype(gap.dtype)[..., None] * gap
    q_slope += (beta == 0).astype(gap.dtype)[..., None] * gap
    change = _change(js, (log_p, log_q), (p_slope, q_slope), temperature, tangents[:3], axis_name)
    if not isinstance(tangents[3], SymbolicZero):
        change += temperature**2 * beta_slope * tangents[3]
    return temperature**2 * js, change


def label_loss(axis_name: AxisName, logits: Array, labels: Array) -> Array:
    """Cross-entropy to class indices; NaN for one outside the classes."""
    known = (labels >= 0) & (labels < class_count(axis_name, logits))
    one = jnp.where(known, 1, jnp.nan).astype(logits.dtype)  # as T, it spoils the gradient too
    log_probs, _ = _log_softmax(logits, one, axis_name)
    hit = class_ids(axis_name, logits) == labels[..., None]
    return -one * _total(jnp.where(hit, log_probs, 0), axis_name)


def listed_and_rest(axis_name: AxisName, logits: Array, ids: Array) -> tuple[Array, Array]:
    """The logits at `ids`, `[..., k]`, and the `logsumexp` of all the others.

    An id is distinct, or negative for none, which gives `-inf`. One past the classes gives NaN.
    """
    width = logits.shape[-1]
    places = ids - _first_class(axis_name, logits)
    places = jnp.where((places >= 0) & (places < width), places, width)  # neither read nor written
    listed, rest = _listed_and_rest(axis_name, logits, places)
    listed = jnp.where(ids < class_count(axis_name, logits), listed, jnp.nan)
    return jnp.where(ids < 0, -jnp.inf, listed), rest


def class_ids(axis_name: AxisName, logits: Array) -> Array:
    """Which class of the whole vocabulary each logit is for."""
    places = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    return places + _first_class(axis_name, logits)


def _first_class(axis_name: AxisName, logits: Array) -> Array | int:
    return 0 if axis_name is None else jax.lax.axis_index(axis_name) * logits.shape[-1]


def class_count(axis_name: AxisName, logits: Array) -> int:
    return logits.shape[-1] * (1 if axis_name is None else jax.lax.axis_size(axis_name))


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def _listed_and_rest(axis_name: AxisName, logits: Array, places: Array) -> tuple[Array, Array]:
    # Summed directly: 1 minus the listed classes' mass would round to 0 for a confident student.
    others = _others(logits, places)
    top = _top(others, axis_name)
    rest = top[..., 0] + jnp.log(_total(jnp.exp(others - top), axis_name))
    return _take(logits, places, axis_name), rest


@_listed_and_rest.defjvp
def _listed_and_rest_jvp(
    axis_name: AxisName, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (logits, places), (d_logits, _) = primals, tangents
    listed, rest = checkpoint_name(_listed_and_rest(axis_name, logits, places), ROW_STATISTICS)
    floor = jnp.finfo(rest.dtype).min
    shares = jnp.exp(_others(logits, places) - jnp.maximum(rest, floor)[..., None])
    d_rest = _total(shares * d_logits, axis_name)
    return (listed, rest), (_take(d_logits, places, axis_name), d_rest)


def _take(x: Array, places: Array, axis_name: AxisName) -> Array:
    taken = jnp.take_along_axis(x, places, -1, mode="fill", fill_value=0)
    return taken if axis_name is None else jax.lax.psum(taken, axis_name)


def _others(logits: Array, places: Array) -> Array:
    """The logits, with `-inf` at `places`. Writing a mask, and not them, saves a copy of them."""

    def row(logits: Array, places: Array) -> Array:
        unlisted = jnp.ones(len(logits), bool).at[places].set(False, mode="drop")
        return jnp.where(unlisted, logits, -jnp.inf)

    return jnp.vectorize(row, signature="(c),(k)->(c)")(logits, places)


def _total(x: Array, axis_name: AxisName) -> Array:
    return x.sum(-1) if axis_name is None else jax.lax.psum(x.sum(-1), axis_name)


def _top(logits: Array, axis_name: AxisName) -> Array:
    """Each row's largest logit, `[..., 1]`, but finite if they are all `-inf`."""
    top = jax.lax.stop_gradient(logits).max(-1, keepdims=True)
    if axis_name is not None:
        top = jax.lax.pmax(top, axis_name)
    return jnp.maximum(top, jnp.finfo(logits.dtype).min)


def _log_softmax(logits: Array, temperature: Array, axis_name: AxisName) -> tuple[Array, Array]:
    """Also returns each row's mass, which is 1, or 0 if the row is all `-inf`."""
    tiny = jnp.finfo(logits.dtype).tiny
    top = checkpoint_name(_top(logits, axis_name), ROW_STATISTICS)
    scaled = (logits - top) / temperature[..., None]
    norm = checkpoint_name(_total(jnp.exp(scaled), axis_name), ROW_STATISTICS)[..., None]
    # The norm is at least 1 unless the row is empty, so `tiny` changes no other row.
    return scaled - jnp.log(norm + tiny), jax.lax.stop_gradient(norm / (norm + tiny))


def _log_ratio(log_p: Array, log_q: Array) -> Array:
    """`log_p - log_q`, but finite where p is 0."""
    limits = jnp.finfo(log_p.dtype)
    # This overflows to -inf wherever p is positive, so a class that q lacks still costs infinity.
    floor = limits.min * (1 + jnp.exp(jax.lax.stop_gradient(log_p)) / limits.tiny)
    return jnp.maximum(log_p, limits.min) - jnp.maximum(log_q, floor)


def _log_add(a: Array, b: Array) -> Array:
    neither = jnp.isneginf(a) & jnp.isneginf(b)
    total = jnp.logaddexp(jnp.where(neither, 0, a), jnp.where(neither, 0, b))
    return jnp.where(neither, -jnp.inf, total)


def _kl_and_slope(log_p: Array, log_q: Array, axis_name: AxisName) -> tuple[Array, Array]:
    """`KL(p || q)`, and its slope in the logits of p."""
    p, log_ratio = jnp.exp(log_p), _log_ratio(log_p, log_q)
    kl = checkpoint_name(_total(p * log_ratio, axis_name), ROW_STATISTICS)
    return kl, p * (log_ratio - kl[..., None])


def _js_and_slopes(
    log_p: Array, log_q: Array, beta: Array, axis_name: AxisName
) -> tuple[Array, Array, Array, Array]:
    """The divergence, and its slopes in p's logits, q's and β while the mixture is held still."""
    log_m = _log_add(arrays.log(beta)[..., None] + log_p, arrays.log(1 - beta)[..., None] + log_q)
    p_kl, p_slope = _kl_and_slope(log_p, log_m, axis_name)
    q_kl, q_slope = _kl_and_slope(log_q, log_m, axis_name)
    p_weight, q_weight = jnp.where(beta == 0, 1, beta), jnp.where(beta == 1, 1, 1 - beta)
    return (
        p_weight * p_kl + q_weight * q_kl,
        p_weight[..., None] * p_slope,
        q_weight[..., None] * q_slope,
        jnp.where((beta == 0) | (beta == 1), 0, p_kl - q_kl),
    )


def _change(
    divergence: Array,
    log_probs: Sequence[Array],
    slopes: Sequence[Array],
    temperature: Array,
    tangents: Sequence[Array],
    axis_name: AxisName,
) -> Array:
    """The tangent of `T² divergence`, from its slopes in each side's `logits / T`."""
    *d_logits, d_temperature = tangents
    change = jnp.zeros_like(divergence)
    for slope, tangent in zip(slopes, d_logits, strict=True):
        if not isinstance(tangent, SymbolicZero):
            change += temperature * _total(slope * tangent, axis_name)
    if not isinstance(d_temperature, SymbolicZero):
        # Each slope sums to 0 over a row, so log-probabilities can stand for logits / T.
        through_logits = _total(jnp.add(*map(arrays.weigh, slopes, log_probs)), axis_name)
        change += temperature * (2 * divergence - through_logits) * d_temperature
    return change
