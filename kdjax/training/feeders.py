"""Two ways to bring a group its batches: gathered on the device, or streamed from the host.

Both draw the same rows, once for each feed. Their arguments and results have a place of the group
on the first axis.
"""

import abc
import functools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdjax.models.base import Variables
from kdjax.problem.rows import Rows
from kdjax.problem.scaling import Scaling
from kdjax.runtime import bounded_jit
from kdjax.teachers.answers import Answers
from kdjax.training.layout import Layout, stack
from kdjax.training.program import Program
from kdjax.training.recipe import Hyperparameters, Mixed, RunState
from kdjax.training.runs import Examples
from kdjax.training.shuffle import batch_positions
from kdjax.training.step import Batch, Terms

#: Changes a batch on the host, given its feed, that feed's key, its step and its rows' indices. It
#: gives their new values and the new answers about them, each unless they stay as they were.
Change = Callable[[int, int, int, np.ndarray], tuple[np.ndarray | None, Answers | None]]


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


class Chunk(NamedTuple):
    """Batches that were made ahead, as `[slots, steps, rows]` and `[places, steps, rows]`."""

    common: Batch
    own: dict[str, chex.ArrayTree]


class Slots(NamedTuple):
    """For each slot of each device: its feed's key, its next step, and how many it takes."""

    key: chex.Array
    step: chex.Array
    count: chex.Array


class Feeder(abc.ABC):
    """Takes a group through its chunks."""

    def __init__(self, program: Program, runs: Hyperparameters, feeds: Feeds):
        self.feeds = feeds
        self._program = program
        self._runs, self._slot = program.layout.per_run((runs, feeds.slot))
        self._keys: np.ndarray | None = None

    def advance(
        self, states: RunState, steps: np.ndarray, counts: np.ndarray
    ) -> tuple[RunState, Terms]:
        """Takes each run `counts` steps on from `steps`, at most a chunk, and sums their losses.

        It consumes `states`, and returns at once.
        """
        chunk = self.chunk(states, steps, counts)
        return _advance_through(self._program, states, self._runs, self._slot, counts, chunk)

    @abc.abstractmethod
    def chunk(self, states: RunState, steps: np.ndarray, counts: np.ndarray) -> Chunk:
        """The batches of that call."""

    def expect(self, steps: np.ndarray, counts: np.ndarray) -> None:  # noqa: B027
        """Says what the next call will be, unless some runs stop."""

    def verify(self) -> None:  # noqa: B027
        """Is called once for each chunk, when it has been taken, and raises if it was faulty."""

    def _feed_keys(self, states: RunState) -> np.ndarray:
        if self._keys is None:
            self._keys = self.feeds.most(np.array(states.key)[:, 0])
        return self._keys

    def _slots(self, states: RunState, steps: np.ndarray, counts: np.ndarray) -> Slots:
        feeds = self.feeds
        by_feed = Slots(self._feed_keys(states), feeds.most(steps), feeds.most(counts))
        return _at(by_feed, feeds.feed[feeds.leaders.ravel()])


class Resident(Feeder):
    """Gathers batches inside the compiled chunk, from `tables` that are on the devices."""

    def __init__(self, program: Program, runs: Hyperparameters, feeds: Feeds, tables: Tables):
        super().__init__(program, runs, feeds)
        leaders = program.layout.per_run(feeds.leaders.ravel() % program.layout.width)
        self._sharing = Sharing(self._slot, leaders)
        self._tables = tables

    def advance(
        self, states: RunState, steps: np.ndarray, counts: np.ndarray
    ) -> tuple[RunState, Terms]:
        shares = self.feeds.leaders.shape[1] < self._program.layout.width
        sharing = self._sharing if shares else None
        return _advance(self._program, states, self._runs, sharing, counts, self._tables)

    def chunk(self, states: RunState, steps: np.ndarray, counts: np.ndarray) -> Chunk:
        slots = self._slots(states, steps, counts)
        return _gathered(self._program, self._runs, self._sharing, slots, self._tables)


class Stream(Feeder):
    """Makes batches on the host, a chunk ahead of the device."""

    def __init__(
        self,
        program: Program,
        runs: Hyperparameters,
        feeds: Feeds,
        tables: Tables,
        change: Change | None,
        thread: Executor,
    ):
        super().__init__(program, runs, feeds)
        self._host_runs = runs
        self._tables = tables
        self._change = change
        self._thread = thread
        self._next: Future[Chunk] | None = None

    def chunk(self, states: RunState, steps: np.ndarray, counts: np.ndarray) -> Chunk:
        if self._next is None:
            return self._made(self._feed_keys(states), steps, counts)
        return self._next.result()

    def expect(self, steps: np.ndarray, counts: np.ndarray) -> None:
        if counts.any() and self._keys is not None:
            self._next = self._thread.submit(self._made, self._keys, steps, counts)

    def _made(self, keys: np.ndarray, steps: np.ndarray, counts: np.ndarray) -> Chunk:
        runs, feeds, program = self._host_runs, self.feeds, self._program
        num_rows, counts = feeds.most(runs.num_rows), feeds.most(counts)
        steps = feeds.most(steps)[:, None] + np.arange(program.chunk, dtype=np.int32)
        positions, masks = batch_positions(
            keys[:, None], steps, num_rows[:, None], program.batch_size
        )
        index = self._tables.index[feeds.most(runs.table)[:, None, None], positions]

        def batches(feed: int) -> Batch:
            own, mask = index[feed, : counts[feed]], masks[feed, : counts[feed]]
            if self._change is None or not len(own):
                return self._tables.common(own, mask)
            asked = zip(steps[feed].tolist(), own, strict=False)
            x, answers = stack([self._change(feed, int(keys[feed]), *one) for one in asked])
            tables = self._tables
            rows = tables.rows.take(own) if x is None else Rows(x)
            teachers = answers or (tables.answers and tables.answers.take(own))
            return Batch(rows.values, mask, teachers=teachers, lengths=rows.lengths)  # type: ignore[arg-type]

        made = [batches(feed) for feed in range(len(counts))]
        slots = [made[feed] for feed in feeds.feed[feeds.leaders.ravel()]]
        common = jax.tree.map(functools.partial(_padded_stack, program.chunk), *slots)
        own = self._tables.own(runs.table[:, None, None], positions[feeds.feed])
        return program.layout.per_run(Chunk(common, own))


class Sharing(NamedTuple):
    """A device's part of `Feeds`: each of its places' slot, and each of its slots' leader."""

    slot: chex.Array
    leaders: chex.Array


class Draw(NamedTuple):
    """What a feed takes in a chunk, as `[steps, rows]`, and where it finds and how it scales it."""

    positions: Array
    masks: Array
    table: chex.Numeric
    scaling: Scaling

    @classmethod
    def of(cls, program: Program, run: Hyperparameters, key: Array, step: Array) -> Self:
        steps = step + jnp.arange(program.chunk, dtype=jnp.int32)
        positions, masks = batch_positions(key, steps, run.num_rows, program.batch_size)
        return cls(positions, masks, run.table, run.scaling)

    def common(self, tables: Tables, offset: Array) -> Batch:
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
def first_states(
    program: Program, runs: Hyperparameters, examples: Batch, given: Variables | None = None
) -> RunState:
    def on_device(own: tuple[Hyperparameters, Batch, Variables | None], _: None) -> RunState:
        return program.layout.each_run(lambda run: program.init(*run), own)

    return program.layout.on_devices(on_device, (runs, examples, given), None)


@functools.partial(bounded_jit, donate_first=True)
def _advance(
    program: Program,
    states: RunState,
    runs: Hyperparameters,
    sharing: Sharing | None,
    counts: chex.Array,
    tables: Tables,
) -> tuple[RunState, Terms]:
    draw = functools.partial(Draw.of, program)

    def alone(
        tables: Tables, own: tuple[RunState, Hyperparameters, Array]
    ) -> tuple[RunState, Terms]:
        state, run, count = own
        drawn = draw(run, state.key[0], state.step)

        def batch_at(offset: Array) -> Batch:
            own = tables.own(run.table, drawn.positions[offset])
            return drawn.common(tables, offset)._replace(**own)

        return program.advance(run, state, batch_at, count)

    def together(
        tables: Tables, drawn: Draw, own: tuple[RunState, Hyperparameters, Array, Array]
    ) -> tuple[RunState, Terms]:
        state, run, count, slot = own

        def batch_at(offset: Array) -> Batch:
            common = jax.vmap(lambda feed: feed.common(tables, offset))(drawn)
            own = tables.own(run.table, drawn.positions[slot, offset])
            return _at(common, slot)._replace(**own)

        return program.advance(run, state, batch_at, count)

    def on_device(
        own: tuple[RunState, Hyperparameters, Array, Sharing | None], tables: Tables
    ) -> tuple[RunState, Terms]:
        states, runs, counts, sharing = own
        if sharing is None:
            return program.layout.each_run(functools.partial(alone, tables), own[:3])
        # A run that has stopped is behind the others of its feed.
        steps = jax.ops.segment_max(states.step, sharing.slot, len(sharing.leaders)).clip(0)
        drawn = jax.vmap(draw)(_at(runs, sharing.leaders), states.key[sharing.leaders, 0], steps)
        advance = functools.partial(together, tables, drawn)
        return program.layout.each_run(advance, (states, runs, counts, sharing.slot))

    return program.layout.on_devices(on_device, (states, runs, counts, sharing), tables)


@bounded_jit
def _gathered(
    program: Program, runs: Hyperparameters, sharing: Sharing, slots: Slots, tables: Tables
) -> Chunk:
    def on_device(own: tuple[Hyperparameters, Sharing, Slots], tables: Tables) -> Chunk:
        runs, sharing, slots = own
        draw = jax.vmap(functools.partial(Draw.of, program))
        drawn = draw(_at(runs, sharing.leaders), slots.key, slots.step)
        index = tables.index[drawn.table[:, None, None], drawn.positions]
        fields = tables.own(runs.table[:, None, None], drawn.positions[sharing.slot])
        return Chunk(tables.common(index, drawn.masks), fields)

    return program.layout.on_devices(on_device, (runs, sharing, slots), tables)


@functools.partial(bounded_jit, donate_first=True)
def _advance_through(
    program: Program,
    states: RunState,
    runs: Hyperparameters,
    slots: chex.Array,
    counts: chex.Array,
    chunk: Chunk,
) -> tuple[RunState, Terms]:
    def advance(common: Batch, own: chex.ArrayTree) -> tuple[RunState, Terms]:
        state, run, slot, count, fields = own

        def batch_at(offset: Array) -> Batch:
            batch, own = _at(common, slot, offset), _at(fields, offset)
            if isinstance(batch.targets, Mixed):
                own["targets"] = batch.targets.replace(targets=own["targets"])
            return batch._replace(x=run.scaling(batch.x), **own)

        return program.advance(run, state, batch_at, count)

    def on_device(divided: tuple[Batch, chex.ArrayTree], _: None) -> tuple[RunState, Terms]:
        common, own = divided
        return program.layout.each_run(functools.partial(advance, common), own)

    own = (states, runs, slots, counts, chunk.own)
    return program.layout.on_devices(on_device, (chunk.common, own), None)
