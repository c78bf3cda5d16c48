"""Feeds rows that stay on the device, many steps to a compiled call."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdjax.rows import Rows
from kdjax.teachers import Answers
from kdjax.training.program import Lane, Program, Tables, shuffle_seed
from kdjax.training.shuffle import batch_positions
from kdjax.training.trained import predict
from kdjax.training.update import Batch, State


class Shared(NamedTuple):
    """What all runs read."""

    rows: Rows
    answers: Answers | None
    tables: Tables

    def batch(self, table: Any, positions: Any, mask: Any) -> Batch:
        index, labels, targets = jax.tree.map(lambda x: x[table, positions], self.tables)
        (x, lengths), teachers = jax.tree.map(lambda x: x[index], (self.rows, self.answers))
        return Batch(x, mask, labels, teachers, targets, lengths)


class Resident:
    """A `Feeder`. `shared` is on the devices already."""

    def __init__(self, program: Program, lanes: Lane, shared: Shared):
        self._program, self._lanes, self._shared = program, program.layout.per_run(lanes), shared

    def start(self) -> State:
        return _start(self._program, self._lanes, self._shared)

    def advance(self, states: State, count: int) -> tuple[State, Array]:
        return _advance(self._program, states, self._lanes, self._shared, np.int32(count))

    def logits(self, variables: Any, index: np.ndarray) -> Array:
        return _logits(self._program, (variables, self._lanes.scaling, index), self._shared.rows)


@functools.partial(jax.jit, static_argnums=0)
def _start(program: Program, lanes: Lane, shared: Shared) -> State:
    def start(lane: Lane, shared: Shared) -> State:
        first = jnp.zeros(program.batch_size, jnp.int32)
        return program.init(lane, shared.batch(lane.table, first, first == 0))

    return program.layout.over_runs(start)(lanes, shared)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _advance(
    program: Program, states: State, lanes: Lane, shared: Shared, count: Array
) -> tuple[State, Array]:
    def advance(run: tuple[State, Lane], common: tuple[Shared, Array]) -> tuple[State, Array]:
        (state, lane), (shared, count) = run, common
        steps = state.step + jnp.arange(program.chunk, dtype=jnp.int32)
        seed = shuffle_seed(state)
        positions, masks = batch_positions(seed, steps, lane.num_rows, program.batch_size)
        masks &= (steps < jnp.minimum(lane.steps, state.step + count))[:, None]

        def body(index: Any, carry: tuple[State, Array]) -> tuple[State, Array]:
            state, total = carry
            batch = shared.batch(lane.table, positions[index], masks[index])
            state, loss = program.step(lane, state, batch)
            return state, total + loss.astype(total.dtype)

        carry = (state, jnp.float32(0))
        if program.layout.loop == "host":
            return body(0, carry)
        stop = count if program.layout.loop == "counted" else program.chunk
        return jax.lax.fori_loop(0, stop, body, carry)

    return program.layout.over_runs(advance)((states, lanes), (shared, count))


@functools.partial(jax.jit, static_argnums=0)
def _logits(program: Program, runs: Any, rows: Rows) -> Array:
    def logits(run: Any, rows: Rows) -> Array:
        variables, scaling, index = run
        return predict(program.model, variables, scaling, *rows.take(index)).logits

    return program.layout.over_runs(logits)(runs, rows)
