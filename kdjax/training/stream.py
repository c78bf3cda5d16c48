"""Feeds batches that the host makes, a chunk ahead of the device."""

import functools
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, Future
from typing import Any

import jax
import numpy as np
from jax import Array

from kdjax.training.program import Lane, Program, Shared, shuffle_seed
from kdjax.training.shuffle import batch_positions
from kdjax.training.step import Batch, State

#: Changes a batch on the host, given its rows' indices and a source of randomness.
Transform = Callable[[Batch, np.ndarray, np.random.Generator], Batch]


class Stream:
    """A `Feeder` that draws the same rows as `Resident`. `shared` stays on the host."""

    def __init__(
        self,
        program: Program,
        lanes: Lane,
        shared: Shared,
        transform: Transform | None,
        thread: Executor,
    ):
        self._program, self._shared = program, shared
        self._transform, self._thread = transform, thread
        self._host_lanes, self._lanes = lanes, program.layout.per_run(lanes)
        self._next: Future[Batch] | None = None
        self._changed: dict[Hashable, Batch] = {}

    def start(self) -> State:
        first = np.zeros((len(self._host_lanes.table), self._program.batch_size), np.int32)
        example = self._shared.batch(self._host_lanes.table[:, None], first, first == 0)
        return _start(self._program, self._lanes, self._program.layout.per_run(example))

    def advance(self, states: State, steps: np.ndarray, counts: np.ndarray) -> tuple[State, Array]:
        if self._next is None:
            self._seeds = np.asarray(shuffle_seed(states))
        batches = self._batches(steps) if self._next is None else self._next.result()
        if (steps + counts < self._host_lanes.steps).any():
            self._next = self._thread.submit(self._batches, steps + counts)
        return _advance(self._program, states, self._lanes, batches, counts, counts.max())

    def logits(self, variables: Any, index: np.ndarray) -> Array:
        rows = self._program.layout.per_run(self._shared.rows.take(index))
        return _logits(self._program, (variables, self._lanes.scaling, rows))

    def _batches(self, first_steps: np.ndarray) -> Batch:
        """`[runs, chunk, rows, ...]`."""
        lanes, program = self._host_lanes, self._program
        steps = first_steps[:, None] + np.arange(program.chunk, dtype=np.int32)
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            drawn = _draw(self._seeds, steps, lanes.num_rows, program.batch_size)
        positions, masks = map(np.asarray, drawn)
        masks = masks & (steps < lanes.steps[:, None])[..., None]
        batches = self._shared.batch(lanes.table[:, None, None], positions, masks)
        if self._transform is not None:
            index = self._shared.tables.rows[lanes.table[:, None, None], positions]
            batches = self._transformed(self._transform, batches, index, steps)
        return program.layout.per_run(batches)

    def _transformed(
        self, transform: Transform, batches: Batch, index: np.ndarray, steps: np.ndarray
    ) -> Batch:
        # Runs of one seed see the same rows changed alike, and a run that waits for the others
        # sees its batch again. Teachers are asked once.
        before, self._changed, parts = self._changed, {}, []
        for place in np.ndindex(steps.shape):
            batch = jax.tree.map(lambda x, place=place: x[place], batches)
            if batch.mask.any():
                seed, step = self._seeds[place[0]], steps[place]
                key = (int(seed), int(step), index[place].tobytes())
                if (changed := self._changed.get(key) or before.get(key)) is None:
                    changed = transform(batch, index[place], np.random.default_rng([seed, step]))
                self._changed[key] = changed
                batch = batch._replace(x=changed.x, teachers=changed.teachers)
            parts.append(batch)
        return jax.tree.map(lambda *x: np.stack(x).reshape(*steps.shape, *x[0].shape), *parts)


_draw = jax.jit(jax.vmap(batch_positions, (0, 0, 0, None)), static_argnums=3)


@functools.partial(jax.jit, static_argnums=0)
def _start(program: Program, lanes: Lane, batches: Batch) -> State:
    return program.layout.over_runs(lambda run, _: program.init(*run))((lanes, batches), None)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _advance(
    program: Program, states: State, lanes: Lane, batches: Batch, counts: Array, most: Array
) -> tuple[State, Array]:
    def advance(run: tuple[State, Lane, Batch, Array], most: Array) -> tuple[State, Array]:
        state, lane, chunk, count = run
        return program.advance(
            lane, state, lambda index: jax.tree.map(lambda x: x[index], chunk), count, most
        )

    return program.layout.over_runs(advance)((states, lanes, batches, counts), most)


@functools.partial(jax.jit, static_argnums=0)
def _logits(program: Program, runs: Any) -> Array:
    return program.layout.over_runs(lambda run, _: program.logits(*run))(runs, None)
