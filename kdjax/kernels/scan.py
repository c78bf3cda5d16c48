"""An LSTM layer as a `lax.scan`, for any platform and size.

It is laid out for XLA's CPU back end. The batch axis is last, so that every gate is a
contiguous run of vectors, and the backward pass is written by hand, because autodiff saves
many more arrays a step.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kdjax.kernels.cell import Cell, next_memory, step_gradients

# A GPU's default would round the operands to TF32.
_dot = functools.partial(jnp.dot, precision="highest")


def layer(cells: Sequence[Cell], x: Array, lengths: Array | None) -> Array:
    """Maps `[T, B, F]` to hidden states `[T, B, H * directions]`, which are zero on padding."""
    live = None if lengths is None else jnp.arange(x.shape[0])[:, None] < lengths[None]
    x = x.swapaxes(1, 2)
    states = [_recur(direction == 1, cell, x, live) for direction, cell in enumerate(cells)]
    return jnp.concatenate(states, axis=1).swapaxes(1, 2)


def _gates(squashed: Array) -> list[Array]:
    """Finishes sigmoid(z) = (tanh(z / 2) + 1) / 2, which lets one tanh serve all four gates."""
    i, f, g, o = (squashed[gate] for gate in range(4))
    return [0.5 * i + 0.5, 0.5 * f + 0.5, g, 0.5 * o + 0.5]


def _forward(reverse: bool, cell: Cell, x: Array, live: Array | None) -> tuple[Array, tuple]:
    hidden, (_, features, batch) = cell.recurrent_kernel.shape[0], x.shape
    halve = np.repeat([0.5, 0.5, 1, 0.5], hidden).astype(x.dtype)[:, None]
    w, u, b = (halve * jnp.atleast_2d(parameter).T for parameter in cell)

    def step(state: tuple[Array, Array], inputs: tuple) -> tuple[tuple[Array, Array], tuple]:
        (h, c), (x_t, live_t) = state, inputs
        z = (w * x_t if features == 1 else _dot(w, x_t)) + b + _dot(u, h)
        squashed = jnp.tanh(z)
        if live_t is not None:
            squashed = jnp.where(live_t[None], squashed, -1)  # Shuts the gates.
        squashed = squashed.reshape(4, hidden, batch)
        gates = _gates(squashed)
        c = next_memory(gates, c)
        h = gates[3] * jnp.tanh(c)
        return (h, c), (h, c, squashed)

    zero = jnp.zeros_like(x, shape=(hidden, batch))
    _, (hs, cs, squashed) = lax.scan(step, (zero, zero), (x, live), reverse=reverse)
    return hs, (cell, x, hs, cs, squashed)


def _backward(reverse: bool, saved: tuple, dhs: Array) -> tuple[Cell, Array, None]:
    cell, x, hs, cs, squashed = saved
    steps, hidden, _ = hs.shape

    def before(states: Array, t: Array) -> Array:
        t = t + 1 if reverse else t - 1
        state = lax.dynamic_index_in_dim(states, t, keepdims=False, allow_negative_indices=False)
        return jnp.where((t >= 0) & (t < steps), state, 0)

    def step(carry: tuple[Array, Array, Array], inputs: tuple) -> tuple[tuple, Array]:
        (dh, dc, dw), (t, x_t, c_t, squashed_t, dh_t) = carry, inputs
        dzs, dc = step_gradients(_gates(squashed_t), before(cs, t), jnp.tanh(c_t), dh + dh_t, dc)
        dz = jnp.concatenate(dzs)
        # One product gives the gradients of both kernels and the bias.
        operands = jnp.concatenate([before(hs, t), x_t, jnp.ones_like(x_t[:1])])
        dw += jnp.einsum("kb,gb->kg", operands, dz, precision="highest")
        return (_dot(cell.recurrent_kernel, dz), dc, dw), _dot(cell.input_kernel, dz)

    zero = jnp.zeros_like(hs[0])
    dw = jnp.zeros_like(x, shape=(hidden + x.shape[1] + 1, 4 * hidden))
    inputs = (jnp.arange(steps), x, cs, squashed, dhs)
    (_, _, dw), dx = lax.scan(step, (zero, zero, dw), inputs, reverse=not reverse)
    return Cell(dw[hidden:-1], dw[:hidden], dw[-1]), dx, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recur(reverse: bool, cell: Cell, x: Array, live: Array | None) -> Array:
    """One direction, from `[T, F, B]` to `[T, H, B]`."""
    return _forward(reverse, cell, x, live)[0]


_recur.defvjp(_forward, _backward)
