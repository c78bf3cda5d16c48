"""An LSTM layer as two GPU kernels, one forward and one backward.

A thread ("lane") owns one hidden unit of one row for the whole sequence, and keeps that unit's
state, weights and weight gradients in registers. `docs/lstm.md` explains the scheme.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import CustomVJPPrimal
from jax.experimental import pallas as pl

from kdjax.kernels import warp
from kdjax.kernels.cell import Cell, next_memory, step_gradients
from kdjax.kernels.warp import Ref

Block = tuple[Array, Array]  # A block's place in the grid: its group of rows, and its direction.

# A lane holds four weights and four gradients for each feature and hidden unit, and has 255
# registers. Wider inputs are multiplied by their kernel beforehand.
_MAX_OPERANDS = 24
# Loads run this many steps ahead, which is about the latency of device memory.
_UNROLL = 4


@jax.jit
def layer(cells: Sequence[Cell], x: Array, lengths: Array | None) -> Array:
    """Maps `[T, B, F]` to hidden states `[T, B, H * directions]`, which are zero on padding."""
    steps, batch, features = x.shape
    hidden = cells[0].recurrent_kernel.shape[0]
    units = pl.next_power_of_2(hidden)
    group = min(pl.next_power_of_2(features), units)
    columns = pl.cdiv(features, group) * group

    def stack(matrices: Sequence[Array], height: int) -> Array:
        """`[height, directions, 4 * units]`. Units added with zero weights stay at zero."""
        by_gate = jnp.stack(matrices, axis=-2).reshape(-1, len(cells), 4, hidden)
        return _pad(by_gate, {0: height, 3: units}).reshape(height, len(cells), 4 * units)

    input_kernels, recurrent_kernels, biases = zip(*cells, strict=True)
    weights = [stack(recurrent_kernels, units), stack(biases, 1)]
    if columns + units <= _MAX_OPERANDS:
        weights.insert(0, stack(input_kernels, columns))
        x = _pad(x, {2: columns})[:, :, None]
    else:
        x = jnp.tensordot(x, stack(input_kernels, features), axes=1, precision="highest")
    hs = _recur(jnp.concatenate(weights), x, lengths)
    return hs[..., :hidden].reshape(steps, batch, -1)


def _pad(array: Array, sizes: dict[int, int]) -> Array:
    return jnp.pad(array, [(0, sizes.get(axis, n) - n) for axis, n in enumerate(array.shape)])


@jax.custom_vjp
def _recur(weights: Array, x: Array, lengths: Array | None) -> Array:
    """The hidden states, `[T, B, directions, H]`, where H is a power of two.

    The rows of `weights`, `[F + H + 1, directions, 4H]`, are the input kernel, the recurrent
    kernel and the bias, and `x` is `[T, B, 1, F]`. If the input kernel has been applied already,
    then F is 0 and `x` is `[T, B, directions, 4H]`.
    """
    return _launch_forward(weights, x, lengths, keep_memory=False)[0]


def _sizes(weights: Array | Ref) -> tuple[int, int, int]:
    """F, H and the number of directions."""
    height, directions, gates = weights.shape
    return height - gates // 4 - 1, gates // 4, directions


def _launch_forward(
    weights: Array, x: Array, lengths: Array | None, *, keep_memory: bool
) -> list[Array]:
    (steps, batch, *_), (_, hidden, directions) = x.shape, _sizes(weights)
    grid = pl.cdiv(batch * hidden, warp.LANES), directions
    states = steps, batch, directions, hidden
    outputs = [states, states if keep_memory else None]
    return warp.launch(_forward_kernel, grid, [weights, x, lengths], outputs)


def _forward(
    weights: CustomVJPPrimal, x: CustomVJPPrimal, lengths: CustomVJPPrimal | None
) -> tuple[Array, tuple]:
    inputs = weights.value, x.value, None if lengths is None else lengths.value
    hs, cs = _launch_forward(*inputs, keep_memory=True)
    # Residuals are traced, but their structure is not, so it can say whether `dx` is wanted.
    return hs, (inputs, hs, cs, () if x.perturbed else None)


def _backward(saved: tuple, dhs: Array) -> tuple[Array, Array | None, None]:
    (weights, x, lengths), hs, cs, wants_dx = saved
    (steps, batch, sources, width), (features, hidden, directions) = x.shape, _sizes(weights)
    blocks = pl.cdiv(batch * hidden, warp.LANES)
    dw_shape = (blocks * warp.LANES // warp.WARP, *weights.shape)
    dx_shape = None if wants_dx is None else (steps, batch, directions, width)
    inputs = [weights, x, lengths, hs, cs, dhs]
    dw, dx = warp.launch(_backward_kernel, (blocks, directions), inputs, [dw_shape, dx_shape])
    if dx is not None and sources < directions:
        dx = dx.sum(axis=2, keepdims=True)
    # Lanes store gradients in their own order, which coalesces. That order is its own inverse.
    rows = np.array(_weight_rows(np.arange(4 * hidden) % hidden, features, hidden))
    return jnp.take_along_axis(dw.sum(axis=0), rows[:, None], 0, mode="promise_in_bounds"), dx, None


_recur.defvjp(_forward, _backward, symbolic_zeros=True)


def _weight_rows(unit: Any, features: int, hidden: int) -> list[Any]:
    """The rows of the weights, in the order that a unit's lane holds them.

    A group of operands (up to H features, or the hidden state) is spread over a row's lanes, and
    lane `j` receives them in the order `j ^ 0, j ^ 1, ...`. An exchange is its own inverse, so the
    same weights serve the transposed product of the backward pass.
    """
    groups = [(start, min(features, hidden)) for start in range(0, features, hidden)]
    groups += [(features, hidden), (features + hidden, 1)]
    return [start + ((unit ^ m) & (size - 1)) for start, size in groups for m in range(size)]


class _Lane:
    """What a lane owns, and the work on it that both kernels do."""

    def __init__(self, block: Block, w_ref: Ref, x_ref: Ref, lengths_ref: Ref | None) -> None:
        self.x_ref = x_ref
        self.steps, batch, *_ = x_ref.shape
        self.features, self.hidden, self.directions = features, hidden, _ = _sizes(w_ref)
        self.group = min(features, hidden)
        self.unroll = min(_UNROLL, pl.cdiv(self.steps, 6))  # Short sequences compile less.

        self.id = block[0] * warp.LANES + warp.lane_ids()
        row = lax.div(self.id, jnp.int32(hidden))
        self.is_spare, self.row = row >= batch, jnp.minimum(row, batch - 1)  # Spares repeat a row.
        self.unit = self.id & (hidden - 1)
        self.direction = block[1]
        self.length = None if lengths_ref is None else lengths_ref[self.row]

        rows = _weight_rows(self.unit, features, hidden)
        self.gate_columns = [gate * hidden + self.unit for gate in range(4)]
        self.x_columns = rows[:features:hidden] if features else self.gate_columns
        *self.weights, self.bias = (
            [w_ref[k, self.direction, column] for column in self.gate_columns] for k in rows
        )

    def time(self, step: Array) -> Array:
        """The position in the sequence of this direction's `step`-th step, or the nearest one."""
        step = jnp.minimum(jnp.maximum(step, 0), self.steps - 1)
        if self.directions == 1:
            return step
        return lax.select(self.direction == 0, step, self.steps - 1 - step)

    def index(self, step: Array) -> tuple[Array, ...]:
        return self.time(step), self.row, self.direction, self.unit

    def load_x(self, step: Array) -> list[Array]:
        source, t = 0 if self.features else self.direction, self.time(step)
        return [self.x_ref[t, self.row, source, k] for k in self.x_columns]

    def gates(self, step: Array, x: list[Array], h: Array) -> tuple[list[Array], list[Array]]:
        """The activated gates, and the operands that were multiplied by `self.weights`."""
        operands = [warp.exchange(value, m) for value in x for m in range(self.group)]
        operands += [warp.exchange(h, m) for m in range(self.hidden)]
        z = self.bias if self.features else [a + b for a, b in zip(x, self.bias, strict=True)]
        for operand, weights in zip(operands, self.weights, strict=True):
            z = [total + operand * w for total, w in zip(z, weights, strict=True)]
        i, f, g, o = warp.sigmoid(z[0]), warp.sigmoid(z[1]), warp.tanh(z[2]), warp.sigmoid(z[3])

        conditions = [] if self.length is None else [self.time(step) < self.length]
        if self.steps % self.unroll:
            conditions += [step >= 0, step < self.steps]
        if conditions:
            live = functools.reduce(jnp.logical_and, conditions)
            i, f = jnp.where(live, i, 0), jnp.where(live, f, 0)
        return [i, f, g, o], operands

    def pull_back(self, dz: list[Array], start: int, size: int) -> Array:
        """The gradient of this lane's member of the group of `size` operands from `start`."""
        shares = [
            _sum([d * w for d, w in zip(dz, weights, strict=True)])
            for weights in self.weights[start : start + size]
        ]
        total = _sum([warp.exchange(share, m) for m, share in enumerate(shares)])
        return _sum_over_lanes(total, size, self.hidden)  # A small group repeats along the row.

    def fold(self, load: Callable, compute: Callable, state: Any, *, reverse: bool) -> Any:
        """Folds `compute(step, load(step), state)` over the steps, loading a few steps ahead.

        If `unroll` does not divide the length, the first round starts outside the sequence.
        There the gates are shut, and whatever is stored is overwritten by the first real step.
        """
        rounds = pl.cdiv(self.steps, self.unroll)

        def steps_of(round_: Array) -> list[Array]:
            remaining = [(rounds - round_) * self.unroll - u for u in range(self.unroll)]
            return [n - 1 if reverse else self.steps - n for n in remaining]

        def body(round_: Array, carry: tuple) -> tuple:
            loaded, state = carry
            ahead = [load(step) for step in steps_of(round_ + 1)]
            for step, values in zip(steps_of(round_), loaded, strict=True):
                state = compute(step, values, state)
            return ahead, state

        first = jnp.int32(0)
        loaded = [load(step) for step in steps_of(first)]
        return lax.fori_loop(first, jnp.int32(rounds), body, (loaded, state))[1]


def _sum(terms: list[Array]) -> Array:
    return functools.reduce(lax.add, terms)


def _sum_over_lanes(value: Array, stride: int, span: int) -> Array:
    """Sums over the lanes that lie `stride` apart within each `span`. All get the result."""
    while stride < span:
        value, stride = value + warp.exchange(value, stride), 2 * stride
    return value


def _forward_kernel(
    block: Block, w_ref: Ref, x_ref: Ref, lengths_ref: Ref | None, hs_ref: Ref, cs_ref: Ref | None
) -> None:
    lane = _Lane(block, w_ref, x_ref, lengths_ref)

    def compute(step: Array, x: list[Array], state: tuple[Array, Array]) -> tuple[Array, Array]:
        h, c = state
        gates, _ = lane.gates(step, x, h)
        c = next_memory(gates, c)
        h = gates[3] * warp.tanh(c)
        warp.store(hs_ref, lane.index(step), h)
        if cs_ref is not None:
            warp.store(cs_ref, lane.index(step), c)
        return h, c

    lane.fold(lane.load_x, compute, (warp.zeros(), warp.zeros()), reverse=False)


def _backward_kernel(
    block: Block,
    w_ref: Ref,
    x_ref: Ref,
    lengths_ref: Ref | None,
    hs_ref: Ref,
    cs_ref: Ref,
    dhs_ref: Ref,
    dw_ref: Ref,
    dx_ref: Ref | None,
) -> None:
    lane = _Lane(block, w_ref, x_ref, lengths_ref)

    def load(step: Array) -> tuple:
        before = lane.index(step - 1)
        return lane.load_x(step), hs_ref[before], cs_ref[before], dhs_ref[lane.index(step)]

    def compute(step: Array, loaded: tuple, state: tuple) -> tuple:
        (x, h, c, dh_out), (dh, dc, dw) = loaded, state
        h, c = jnp.where(step > 0, h, 0), jnp.where(step > 0, c, 0)
        # Computing the gates again saves them a round trip through device memory.
        gates, operands = lane.gates(step, x, h)
        dz, dc = step_gradients(gates, c, warp.tanh(next_memory(gates, c)), dh + dh_out, dc)
        dh = lane.pull_back(dz, lane.features, lane.hidden)
        if dx_ref is not None:
            starts = range(0, lane.features, lane.hidden)
            dx = [lane.pull_back(dz, start, lane.group) for start in starts] if starts else dz
            for column, value in zip(lane.x_columns, dx, strict=True):
                warp.store(dx_ref, (lane.time(step), lane.row, lane.direction, column), value)
        terms = [*([operand * d for d in dz] for operand in operands), dz]
        return dh, dc, jax.tree.map(lax.add, dw, terms)

    zero = warp.zeros()
    *_, dw = lane.fold(load, compute, (zero, zero, [[zero] * 4] * w_ref.shape[0]), reverse=True)

    # Each warp adds up its rows' gradients, and XLA adds up the warps'.
    warp_id = lax.div(lane.id, jnp.int32(warp.WARP))
    for k, by_gate in enumerate(dw):
        for column, value in zip(lane.gate_columns, by_gate, strict=True):
            total = _sum_over_lanes(jnp.where(lane.is_spare, 0, value), lane.hidden, warp.WARP)
            warp.store(dw_ref, (warp_id, k, lane.direction, column), total)
