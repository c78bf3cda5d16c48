"""Two ways to bring a group its batches: gathered on the device, or streamed from the host.

Both draw the same rows. Their arguments and results have a run on the first axis.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdjax.problem.rows import Rows
from kdjax.problem.scaling import Scaling
from kdjax.runtime import bounded_jit
from kdjax.teachers.answers import Answers
from kdjax.training.program import Hyperparameters, Program
from kdjax.training.runs import Examples
from kdjax.training.shuffle import batch_positions
from kdjax.training.stage import Stage
from kdjax.training.step import Batch, State

#: Changes a stage's batch on the host, given its rows' indices and a source of randomness.
Transform = Callable[[Stage, Batch, np.ndarray, np.random.Generator], Batch]


class Tables(NamedTuple):
    """All that batches are gathered from.

    Attributes:
        rows: The sweep's rows.
        answers: What the teachers said about them.
        index: For each distinct `Examples`, its rows, as `[tables, positions]`.
        labels: Their labels.
        targets: Their targets.
    """

    rows: Rows
    answers: Answers | None
    index: chex.Array
    labels: chex.Array
    targets: chex.ArrayTree | None

    @classmethod
    def of(
        cls, rows: Rows, answers: Answers | None, examples: Sequence[Examples], positions: int
    ) -> Self:
        """Repeats each of `examples` up to `positions`, or cuts it short."""

        def padded(one: Examples) -> chex.ArrayTree:
            repeated = np.arange(positions) % len(one.rows)
            return jax.tree.map(lambda x: x[repeated], (one.rows, one.labels, one.targets))

        return cls(rows, answers, *stack([padded(one) for one in examples]))

    def batch(self, table: chex.Numeric, positions: chex.Numeric, mask: chex.Array) -> Batch:
        examples = (self.index, self.labels, self.targets)
        index, labels, targets = jax.tree.map(lambda x: x[table, positions], examples)
        (x, lengths), teachers = jax.tree.map(lambda x: x[index], (self.rows, self.answers))
        return Batch(x, mask, labels, teachers, targets, lengths)


class Resident:
    """Gathers batches inside the compiled chunk, from `tables` that are on the devices."""

    def __init__(self, program: Program, runs: Hyperparameters, tables: Tables):
        self._program, self._runs, self._tables = program, program.layout.per_run(runs), tables

    def advance(self, states: State, steps: np.ndarray, counts: np.ndarray) -> tuple[State, Array]:
        """Takes each run `counts` steps on, at most a chunk, and sums their losses.

        It consumes `states`, which have taken `steps`. Each call starts where the last one ended.
        """
        return _advance(self._program, states, self._runs, self._tables, counts, counts.max())

    def logits(self, variables: chex.ArrayTree, index: np.ndarray) -> Array:
        """Each run's logits for its own rows, `index`."""
        return _logits(self._program, (variables, self._runs.scaling, index), self._tables.rows)


class Stream:
    """Makes batches on the host, a chunk ahead of the device. It has the methods of `Resident`."""

    def __init__(
        self,
        program: Program,
        runs: Hyperparameters,
        tables: Tables,
        transform: Transform | None,
        thread: Executor,
    ):
        self._program, self._tables = program, tables
        self._transform, self._thread = transform, thread
        self._host_runs, self._runs = runs, program.layout.per_run(runs)
        self._next: Future[Batch] | None = None
        self._changed: dict[Hashable, Batch] = {}

    def advance(self, states: State, steps: np.ndarray, counts: np.ndarray) -> tuple[State, Array]:
        if self._next is None:
            self._seeds = np.array(states.key)[:, 0]
        batches = self._batches(steps) if self._next is None else self._next.result()
        if (steps + counts < self._host_runs.steps).any():
            self._next = self._thread.submit(self._batches, steps + counts)
        return _advance_streamed(self._program, states, self._runs, batches, counts, counts.max())

    def logits(self, variables: chex.ArrayTree, index: np.ndarray) -> Array:
        rows = self._program.layout.per_run(self._tables.rows.take(index))
        return _logits_streamed(self._program, (variables, self._runs.scaling, rows))

    def _batches(self, first_steps: np.ndarray) -> Batch:
        """`[runs, chunk, rows, ...]`."""
        runs, program = self._host_runs, self._program
        steps = first_steps[:, None] + np.arange(program.chunk, dtype=np.int32)
        seeds, num_rows, last, table = (
            np.asarray(x)[:, None] for x in (self._seeds, runs.num_rows, runs.steps, runs.table)
        )
        positions, masks = batch_positions(seeds, steps, num_rows, program.batch_size)
        batches = self._tables.batch(table[..., None], positions, masks & (steps < last)[..., None])
        if self._transform is not None:
            index = np.asarray(self._tables.index[table[..., None], positions])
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
                    rng = np.random.default_rng([seed, step])
                    changed = transform(self._host_runs.stage, batch, index[place], rng)
                self._changed[key] = changed
                batch = batch._replace(x=changed.x, teachers=changed.teachers)
            parts.append(batch)
        return jax.tree.map(lambda x: x.reshape(*steps.shape, *x.shape[1:]), stack(parts))


Feeder = Resident | Stream


def stack(trees: Sequence[chex.ArrayTree]) -> chex.ArrayTree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@functools.partial(bounded_jit, brief=True)
def first_states(program: Program, runs: Hyperparameters, examples: Batch) -> State:
    return program.layout.over_runs(lambda run, _: program.init(*run))((runs, examples), None)


@functools.partial(bounded_jit, donate_first=True)
def _advance(
    program: Program,
    states: State,
    runs: Hyperparameters,
    tables: Tables,
    counts: chex.Array,
    most: Array,
) -> tuple[State, Array]:
    def advance(
        own: tuple[State, Hyperparameters, Array], shared: tuple[Tables, Array]
    ) -> tuple[State, Array]:
        (state, run, count), (tables, most) = own, shared
        steps = state.step + jnp.arange(program.chunk, dtype=jnp.int32)
        positions, masks = batch_positions(state.key[0], steps, run.num_rows, program.batch_size)
        return program.advance(
            run, state, lambda i: tables.batch(run.table, positions[i], masks[i]), count, most
        )

    return program.layout.over_runs(advance)((states, runs, counts), (tables, most))


@functools.partial(bounded_jit, donate_first=True)
def _advance_streamed(
    program: Program,
    states: State,
    runs: Hyperparameters,
    batches: Batch,
    counts: chex.Array,
    most: Array,
) -> tuple[State, Array]:
    def advance(
        own: tuple[State, Hyperparameters, Batch, Array], most: Array
    ) -> tuple[State, Array]:
        state, run, chunk, count = own
        return program.advance(
            run, state, lambda i: jax.tree.map(lambda x: x[i], chunk), count, most
        )

    return program.layout.over_runs(advance)((states, runs, batches, counts), most)


@bounded_jit
def _logits(
    program: Program, runs: tuple[chex.ArrayTree, Scaling, chex.Array], rows: Rows
) -> Array:
    def logits(own: tuple[chex.ArrayTree, Scaling, Array], rows: Rows) -> Array:
        variables, scaling, index = own
        return program.logits(variables, scaling, rows.take(index))

    return program.layout.over_runs(logits)(runs, rows)


@bounded_jit
def _logits_streamed(program: Program, runs: tuple[chex.ArrayTree, Scaling, Rows]) -> Array:
    return program.layout.over_runs(lambda own, _: program.logits(*own))(runs, None)
