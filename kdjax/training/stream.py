"""Feeds batches that the host makes, a step ahead of the device."""

import functools
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import jax
import numpy as np
from jax import Array

from kdjax.training.program import Lane, Program, shuffle_seed
from kdjax.training.resident import Shared
from kdjax.training.shuffle import batch_positions
from kdjax.training.trained import predict
from kdjax.training.update import Batch, State

#: Changes a batch on the host, given its rows' indices and a source of randomness.
Transform = Callable[[Batch, np.ndarray, np.random.Generator], Batch]


class Stream:
    """A `Feeder` that draws the same rows as `Resident`. `shared` stays on the host."""

    def __init__(
        self, program: Program, lanes: Lane, shared: Shared, transform: Transform, thread: Executor
    ):
        self._program, self._shared = program, shared
        self._transform, self._thread = transform, thread
        self._host_lanes, self._lanes = lanes, program.layout.per_run(lanes)
        self._step = 0

    def start(self) -> State:
        first = np.zeros((len(self._host_lanes.table), self._program.batch_size), np.int32)
        example = self._shared.batch(self._host_lanes.table[:, None], first, first == 0)
        states = _start(self._program, self._lanes, self._program.layout.per_run(example))
        self._seeds = np.asarray(shuffle_seed(states))
        self._next = self._thread.submit(self._batches, 0)
        return states

    def advance(self, states: State, count: int) -> tuple[State, Array]:
        batches = self._next.result()
        self._step += count
        if self._step < self._host_lanes.steps.max():
            self._next = self._thread.submit(self._batches, self._step)
        return _advance(self._program, states, self._lanes, batches)

    def logits(self, variables: Any, index: np.ndarray) -> Array:
        rows = self._program.layout.per_run(self._shared.rows.take(index))
        return _logits(self._program, (variables, self._lanes.scaling, *rows))

    def _batches(self, step: int) -> Batch:
        lanes = self._host_lanes
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            drawn = _draw(
                self._seeds, np.array([step], np.int32), lanes.num_rows, self._program.batch_size
            )
        positions, masks = (np.asarray(array)[:, 0] for array in drawn)
        batches, changed = [], {}
        for run, (table, seed) in enumerate(zip(lanes.table, self._seeds, strict=True)):
            mask = masks[run] & (step < lanes.steps[run])
            batch = self._shared.batch(table, positions[run], mask)
            if mask.any():
                # Runs of one seed see the same rows changed alike, so teachers are asked once.
                index = self._shared.tables.rows[table, positions[run]]
                if (key := (seed, index.tobytes())) not in changed:
                    rng = np.random.default_rng([seed, step])
                    changed[key] = self._transform(batch, index, rng)
                batch = batch._replace(x=changed[key].x, teachers=changed[key].teachers)
            batches.append(batch)
        return self._program.layout.per_run(jax.tree.map(lambda *x: np.stack(x), *batches))


_draw = jax.jit(jax.vmap(batch_positions, (0, None, 0, None)), static_argnums=3)


@functools.partial(jax.jit, static_argnums=0)
def _start(program: Program, lanes: Lane, batches: Batch) -> State:
    return program.layout.over_runs(lambda run, _: program.init(*run))((lanes, batches), None)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _advance(program: Program, states: State, lanes: Lane, batches: Batch) -> tuple[State, Array]:
    step = program.layout.over_runs(lambda run, _: program.step(*run))
    return step((lanes, states, batches), None)


@functools.partial(jax.jit, static_argnums=0)
def _logits(program: Program, runs: Any) -> Array:
    return program.layout.over_runs(lambda run, _: predict(program.model, *run).logits)(runs, None)
