"""Hands a stack of LSTM layers to `lstm.cc`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdjax.kernels.cell import Cell, Layers
from kdjax.kernels.native import library, primitives

Implementation = Callable[[Layers, Array, Array | None], Array]

_MOST_UNITS = 128  # Beyond this the weights leave the cache, which XLA's products allow for.


def obstacle(layers: Layers, x: Array) -> str | None:
    """Why the native LSTM cannot run this problem, if it cannot."""
    if any(_hidden(cells) > _MOST_UNITS for cells in layers):
        return f"holds at most {_MOST_UNITS} hidden units"
    return library.obstacle([x, *jax.tree.leaves(layers)])


def run(
    with_scan: Implementation, layers: Layers, x: Array, lengths: Array | None, *, every_step: bool
) -> Array:
    """The same function as `with_scan`, which stands in wherever native code cannot go."""
    padded, groups = [], None
    for cells in layers:
        padded.append([_pad(cell, groups) for cell in cells])
        groups = len(cells)
    sizes = tuple((_hidden(cells), len(cells)) for cells in padded)
    weights = jnp.concatenate([array.ravel() for array in jax.tree.leaves(padded)])
    stack = _Stack(x.shape[1], x.shape[2], sizes, every_step, with_scan)
    states = primitives.call(stack, weights, x, lengths)
    leading = states.shape[:-1]
    return states.reshape(*leading, groups, -1)[..., : _hidden(layers[-1])].reshape(*leading, -1)


def _hidden(cells: Sequence[Cell]) -> int:
    return cells[0].recurrent_kernel.shape[0]


def _pad(cell: Cell, directions_below: int | None) -> Cell:
    """Adds units to fill the vectors. Nothing reads them, as their outgoing weights are zero."""

    def pad(array: Array, axis: int, groups: int, value: float) -> Array:
        if not (extra := -(array.shape[axis] // groups) % library.PADDING):
            return array
        before, after = array.shape[:axis], array.shape[axis + 1 :]
        widths = [(0, extra if index == axis + 1 else 0) for index in range(array.ndim + 1)]
        array = jnp.pad(array.reshape(*before, groups, -1, *after), widths, constant_values=value)
        return array.reshape(*before, -1, *after)

    # Incoming weights of zero would turn an infinite input into NaN.
    input_kernel, recurrent_kernel, bias = (pad(array, array.ndim - 1, 4, 1) for array in cell)
    if directions_below is not None:
        input_kernel = pad(input_kernel, 0, directions_below, 0)
    return Cell(input_kernel, pad(recurrent_kernel, 0, 1, 0), bias)


@dataclasses.dataclass(frozen=True)
class _Stack:
    name: ClassVar[str] = "lstm"

    steps: int
    features: int
    layers: tuple[tuple[int, int], ...]  # each one's hidden units and directions
    every_step: bool
    with_scan: Implementation = dataclasses.field(compare=False, repr=False)

    @property
    def sizes(self) -> tuple[int, ...]:
        layers = np.ravel(self.layers).tolist()
        return self.steps, self.features, self.every_step, len(self.layers), *layers

    @property
    def output_shape(self) -> tuple[int, ...]:
        hidden, directions = self.layers[-1]
        return (self.steps, hidden * directions) if self.every_step else (hidden * directions,)

    def plain(self, weights: Array, x: Array, lengths: Array | None = None) -> Array:
        layers, features = [], self.features
        for hidden, directions in self.layers:
            rows = features + hidden + 1
            own, weights = jnp.split(weights, [directions * rows * 4 * hidden])
            matrices = own.reshape(directions, rows, 4 * hidden)
            layers.append([Cell(w[:features], w[features:-1], w[-1]) for w in matrices])
            features = hidden * directions
        return self.with_scan(layers, x, lengths)
