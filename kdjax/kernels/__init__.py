"""The LSTM recurrence."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Cell(NamedTuple):
    """One direction of one layer. The gates are input, forget, cell, output, as in PyTorch."""

    input_kernel: Array  # [features, 4H]
    recurrent_kernel: Array  # [H, 4H]
    bias: Array  # [4H]


def _sweep(cell: Cell, x: Array, mask: Array, reverse: bool) -> tuple[Array, Array]:
    def step(state: tuple[Array, Array], row: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        (h, c), (z, live) = state, row
        i, f, g, o = jnp.split(z + jnp.dot(h, cell.recurrent_kernel, precision="highest"), 4, -1)
        new_c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jnp.where(live, jax.nn.sigmoid(o) * jnp.tanh(new_c), h)
        return (h, jnp.where(live, new_c, c)), h

    z = jnp.dot(x, cell.input_kernel, precision="highest") + cell.bias[None, None]
    zero = jnp.zeros_like(z[0, :, : len(cell.recurrent_kernel)])
    (h, _), hs = jax.lax.scan(step, (zero, zero), (z, mask), reverse=reverse)
    return hs, h


def lstm(
    layers: Sequence[Sequence[Cell]],
    x: Array,
    lengths: Array | None = None,
    *,
    implementation: str = "auto",
) -> Array:
    """The last layer's final hidden state, `[B, H * directions]`."""
    batch, steps, _ = x.shape
    lengths = jnp.full(batch, steps) if lengths is None else lengths
    mask = jnp.arange(steps)[:, None, None] < lengths[None, :, None]
    x = jnp.where(mask, x.swapaxes(0, 1), 0)
    for layer in layers:
        outputs, finals = zip(*(_sweep(c, x, mask, d == 1) for d, c in enumerate(layer)), strict=True)
        x = jnp.concatenate(outputs, -1)
    return jnp.concatenate(finals, -1)
