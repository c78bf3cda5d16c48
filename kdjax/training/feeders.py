"""Two ways to bring a group its batches: gathered on the device, or streamed from the host.

Both draw the same rows, once for each feed. Their arguments and results have a place of the group
on the first axis.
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
from kdjax.training.augmenter import Request
from kdjax.training.layout import Layout, stack
from kdjax.training.program import Hyperparameters, Program
from kdjax.training.runs import Examples
from kdjax.training.shuffle import batch_positions
from kdjax.training.step import Batch, State

#: Changes a batch on the host. It gives the new values, and new answers if the teachers are asked.
Change = Callable[[Request], tuple[np.ndarray, Answers | None]]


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

    def common(self, index: chex.Array, mask: chex.Array) -> Batch:
        """The part of a batch that is the same for every setting."""
        (x, lengths), teachers = jax.tree.map(lambda x: x[index], (self.rows, self.answers))
        return Batch(x, mask, teachers=teachers, lengths=lengths)

    def own(self, table: chex.Numeric, positions: chex.Numeric) -> dict[str, chex.ArrayTree]:
        """The other fields."""
        fields = {"labels": self.labels, "targets": self.targets}
        return jax.tree.map(lambda x: x[table, positions], fields)


class Feeds(NamedTuple):
    """A feed is the runs of a group that take the same rows at the same time.

    Each device has a slot for each of the feeds of its runs.

    Attributes:
        feed: Each place's.
        slot: Each place's, among those of its device.
        leaders: For each slot, one of its places, as `[devices, slots]`.
    """

    feed: np.ndarray
    slot: np.ndarray
    leaders: np.ndarray

    @classmethod
    def of(cls, sources: Sequence[Hashable], layout: Layout, slots: int = 1) -> Self:
        """Places of equal source share a feed. `slots` is doubled until it is enough."""
        numbers: dict[Hashable, int] = {}
        feed = np.array([numbers.setdefault(source, len(numbers)) for source in sources])
        by_device = feed.reshape(-1, layout.width)
        found = [np.unique(own, return_index=True, return_inverse=True)[1:] for own in by_device]
        while slots < max(len(firsts) for firsts, _ in found):
            slots *= 2
        if slots >= layout.width:
            places = np.arange(len(feed))
            return cls(feed, places % layout.width, places.reshape(by_device.shape))
        starts = np.arange(0, len(feed), layout.width)[:, None]
        leaders = starts + np.stack([np.resize(firsts, slots) for firsts, _ in found])
        return cls(feed, np.concatenate([slot for _, slot in found]), leaders)

    def most(self, values: np.ndarray) -> np.ndarray:
        """Each feed's largest among the places' `values`, which are not negative."""
        largest = np.zeros(self.feed.max() + 1, values.dtype)
        np.maximum.at(largest, self.feed, values)
        return largest


class Resident:
    """Gathers batches inside the compiled chunk, from `tables` that are on the devices."""

    def __init__(self, program: Program, runs: Hyperparameters, feeds: Feeds, tables: Tables):
        layout = program.layout
        shares = feeds.leaders.shape[1] < layout.width
        sharing = Sharing(feeds.slot, feeds.leaders.ravel() % layout.width) if shares else None
        self._program = program
        self._runs = layout.per_run((runs, sharing))
        self.feeds = feeds
        self._tables = tables

    def advance(self, states: State, steps: np.ndarray, counts: np.ndarray) -> tuple[State, Array]:
        """Takes each run `counts` steps on from `steps`, at most a chunk, and sums their losses.

        It consumes `states`, and returns at once.
        """
        return _advance(self._program, states, *self._runs, counts, self._tables)

    def expect(self, steps: np.ndarray, counts: np.ndarray) -> None:
        """Says what the next call will be, unless some runs stop."""


class Stream:
    """Makes batches on the host, a chunk ahead of the device. It has the methods of `Resident`."""

    def __init__(
        self,
        program: Program,
        runs: Hyperparameters,
        feeds: Feeds,
        tables: Tables,
        change: Change | None,
        thread: Executor,
    ):
        self._program = program
        self._host_runs = runs
        self._runs = program.layout.per_run((runs, feeds.slot))
        self.feeds = feeds
        self._tables = tables
        self._change = change
        self._thread = thread
        self._next: Future[Chunk] | None = None

    def advance(self, states: State, steps: np.ndarray, counts: np.ndarray) -> tuple[State, Array]:
        if self._next is None:
            self._keys = np.array(states.key)[:, 0]
        chunk = self._chunk(steps, counts) if self._next is None else self._next.result()
        return _advance_streamed(self._program, states, *self._runs, counts, chunk)

    def expect(self, steps: np.ndarray, counts: np.ndarray) -> None:
        if counts.any():
            self._next = self._thread.submit(self._chunk, steps, counts)

    def _chunk(self, steps: np.ndarray, counts: np.ndarray) -> "Chunk":
        runs, feeds, program = self._host_runs, self.feeds, self._program
        seeds, keys = feeds.most(runs.seed), feeds.most(self._keys)
        num_rows, counts = feeds.most(runs.num_rows), feeds.most(counts)
        offsets = np.arange(program.chunk, dtype=np.int32)
        steps = feeds.most(steps)[:, None] + offsets
        positions, masks = batch_positions(
            keys[:, None], steps, num_rows[:, None], program.batch_size
        )
        index = self._tables.index[feeds.most(runs.table)[:, None, None], positions]

        def batches(feed: int) -> Batch:
            taken = slice(counts[feed])
            if self._change is None or not counts[feed]:
                return self._tables.common(index[feed, taken], masks[feed, taken])
            asked = zip(steps[feed, taken].tolist(), index[feed, taken], strict=True)
            requests = (Request(int(seeds[feed]), int(keys[feed]), *batch) for batch in asked)
            x, answers = stack([self._change(request) for request in requests])
            if answers is None and self._tables.answers is not None:
                answers = self._tables.answers.take(index[feed, taken])
            return Batch(x, masks[feed, taken], teachers=answers)

        made = [batches(feed) for feed in range(len(counts))]
        slots = [made[feed] for feed in feeds.feed[feeds.leaders.ravel()]]
        common = jax.tree.map(functools.partial(_padded_stack, program.chunk), *slots)
        own = self._tables.own(runs.table[:, None, None], positions[feeds.feed])
        return program.layout.per_run(Chunk(common, own))


Feeder = Resident | Stream


class Sharing(NamedTuple):
    """A device's part of `Feeds`: each of its places' slot, and each of its slots' leader."""

    slot: chex.Array
    leaders: chex.Array


class Chunk(NamedTuple):
    """Streamed batches, as `[slots, steps, rows]` and `[places, steps, rows]`."""

    common: Batch
    own: dict[str, chex.ArrayTree]


class Draw(NamedTuple):
    """What a feed takes in a chunk, as `[steps, rows]`, and where it finds and how it scales it."""

    positions: Array
    masks: Array
    table: chex.Numeric
    scaling: Scaling

    @classmethod
    def of(cls, program: Program, run: Hyperparameters, key: Array, step: Array) -> Self:
        steps = step + jnp.arange(program.chunk, dtype=jnp.int32)
        positions, masks = batch_positions(key[0], steps, run.num_rows, program.batch_size)
        return cls(positions, masks, run.table, run.scaling)

    def common(self, tables: Tables, offset: Array | int) -> Batch:
        batch = tables.common(tables.index[self.table, self.positions[offset]], self.masks[offset])
        return batch._replace(x=self.scaling(batch.x))


def _padded_stack(length: int, *parts: np.ndarray) -> np.ndarray:
    """The steps past a part's end are never taken, so they may hold anything that is valid."""
    dtype = np.result_type(*[part.dtype for part in parts if len(part)])
    stacked = np.empty((len(parts), length, *parts[0].shape[1:]), dtype)
    for into, part in zip(stacked, parts, strict=True):
        into[: len(part)] = part
        into[len(part) :] = 1
    return stacked


def _at(tree: chex.ArrayTree, *index: Array | int) -> chex.ArrayTree:
    return jax.tree.map(lambda x: x[index], tree)


@functools.partial(bounded_jit, brief=True)
def first_states(program: Program, runs: Hyperparameters, examples: Batch) -> State:
    def on_device(own: tuple[Hyperparameters, Batch], _: None) -> State:
        return program.layout.each_run(lambda run: program.init(*run), own)

    return program.layout.on_devices(on_device, (runs, examples), None)


@functools.partial(bounded_jit, donate_first=True)
def _advance(
    program: Program,
    states: State,
    runs: Hyperparameters,
    sharing: Sharing | None,
    counts: chex.Array,
    tables: Tables,
) -> tuple[State, Array]:
    draw = functools.partial(Draw.of, program)

    def alone(tables: Tables, own: tuple[State, Hyperparameters, Array]) -> tuple[State, Array]:
        state, run, count = own
        drawn = draw(run, state.key, state.step)

        def batch_at(offset: Array | int) -> Batch:
            own = tables.own(run.table, drawn.positions[offset])
            return drawn.common(tables, offset)._replace(**own)

        return program.advance(run, state, batch_at, count)

    def together(
        tables: Tables, drawn: Draw, own: tuple[State, Hyperparameters, Array, Array]
    ) -> tuple[State, Array]:
        state, run, count, slot = own

        def batch_at(offset: Array | int) -> Batch:
            common = jax.vmap(lambda feed: feed.common(tables, offset))(drawn)
            own = tables.own(run.table, drawn.positions[slot, offset])
            return _at(common, slot)._replace(**own)

        return program.advance(run, state, batch_at, count)

    def on_device(
        own: tuple[State, Hyperparameters, Array, Sharing | None], tables: Tables
    ) -> tuple[State, Array]:
        states, runs, counts, sharing = own
        if sharing is None:
            return program.layout.each_run(functools.partial(alone, tables), own[:3])
        # A run that has stopped is behind the others of its feed.
        steps = jax.ops.segment_max(states.step, sharing.slot, len(sharing.leaders)).clip(0)
        drawn = jax.vmap(draw)(*_at((runs, states.key), sharing.leaders), steps)
        advance = functools.partial(together, tables, drawn)
        return program.layout.each_run(advance, (states, runs, counts, sharing.slot))

    return program.layout.on_devices(on_device, (states, runs, counts, sharing), tables)


@functools.partial(bounded_jit, donate_first=True)
def _advance_streamed(
    program: Program,
    states: State,
    runs: Hyperparameters,
    slots: chex.Array,
    counts: chex.Array,
    chunk: Chunk,
) -> tuple[State, Array]:
    def advance(common: Batch, own: chex.ArrayTree) -> tuple[State, Array]:
        state, run, slot, count, fields = own

        def batch_at(offset: Array | int) -> Batch:
            batch = _at(common, slot, offset)
            return batch._replace(x=run.scaling(batch.x), **_at(fields, offset))

        return program.advance(run, state, batch_at, count)

    def on_device(divided: tuple[Batch, chex.ArrayTree], _: None) -> tuple[State, Array]:
        common, own = divided
        return program.layout.each_run(functools.partial(advance, common), own)

    own = (states, runs, slots, counts, chunk.own)
    return program.layout.on_devices(on_device, (chunk.common, own), None)
