"""Feeds rows that stay on the device, many steps to a compiled call."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdjax.problem.rows import Rows
from kdjax.training.program import Lane, Program, Shared, shuffle_seed
from kdjax.training.shuffle import batch_positions
from kdjax.training.step import Batch, State


class Resident:
    """A `Feeder`. `shared` is on the devices already."""

    def __init__(self, program: Program, lanes: Lane, shared: Shared):
        self._program, self._lanes, self._shared = program, program.layout.per_run(lanes), shared

    def start(self) -> State:
        return _start(self._program, self._lanes, self._shared)

    def advance(self, states: State, steps: np.ndarray, counts: np.ndarray) -> tuple[State, Array]:
        return _advance(self._program, states, self._lanes, self._shared, counts, counts.max())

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
    program: Program, states: State, lanes: Lane, shared: Shared, counts: Array, most: Array
) -> tuple[State, Array]:
    def advance(run: tuple[State, Lane, Array], common: tuple[Shared, Array]) -> Any:
        (state, lane, count), (shared, most) = run, common
        steps = state.step + jnp.arange(program.chunk, dtype=jnp.int32)
        seed = shuffle_seed(state)
        positions, masks = batch_positions(seed, steps, lane.num_rows, program.batch_size)

        def batch(index: Any) -> Batch:
            return shared.batch(lane.table, positions[index], masks[index])

        return program.advance(lane, state, batch, count, most)

    return program.layout.over_runs(advance)((states, lanes, counts), (shared, most))


@functools.partial(jax.jit, static_argnums=0)
def _logits(program: Program, runs: Any, rows: Rows) -> Array:
    def logits(run: Any, rows: Rows) -> Array:
        variables, scaling, index = run
        return program.logits(variables, scaling, rows.take(index))

    return program.layout.over_runs(logits)(runs, rows)
