"""Trains one group of runs in one stage: chunks of steps, with checks between them."""

import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np

from kdjax.checkpoint.snapshots import Log, Snapshot
from kdjax.runtime import bounded_jit
from kdjax.training.feeders import Feeder
from kdjax.training.layout import stack
from kdjax.training.options import Options
from kdjax.training.program import Program
from kdjax.training.recipe import RunState
from kdjax.training.runs import RunStage
from kdjax.training.scoring import Score
from kdjax.training.step import Terms


class Weights(NamedTuple):
    """The part of a `RunState` that outlasts its training."""

    variables: chex.ArrayTree
    extra: chex.ArrayTree | None

    @classmethod
    def of(cls, state: RunState) -> Self:
        return cls(state.student, state.extra)


class Group:
    """Runs that share a compiled call. Each is checked at its own steps, whatever its company.

    The host reads a result only once the next chunk is under way, so the device never waits for
    it. A run that stops has therefore taken one chunk too many, which is forgotten.

    Arrays have an entry for each place in the layout. Places past the `members` only even out the
    devices, and never take a step.

    Attributes:
        stopped: Which runs have ended early: they diverged, or their patience ran out.
    """

    def __init__(
        self,
        members: Sequence[RunStage],
        program: Program,
        feeder: Feeder,
        score: Score | None,
        states: RunState,
        saved: Sequence[Snapshot | None],
        options: Options,
        on_check: Callable[[RunStage, np.ndarray, dict[str, float]], None],
    ):
        """Starts from `states`, or for a member that has one, from its `saved` snapshot.

        `score` is None if no member validates. `on_check` gets a member, each new row of its
        history, and the means of its named terms.
        """
        self._members = members
        self._program = program
        self._feeder = feeder
        self._score = score
        self._metric = options.metric
        self._patience = options.patience
        self._on_check = on_check
        size = program.layout.group_size
        self.stopped = np.zeros(size, bool)
        self._checks = _table([member.checks for member in members], size)

        step, checks, best_check = np.zeros((3, size), np.int32)
        columns = 2 + len(self._metric.reported)
        history = np.full((size, self._checks.shape[1] - 1, columns), np.nan)
        self._log = Log(step, np.zeros(size), checks, history, best_check, {})
        self._states = states
        self._unread: deque[Callable[[], None]] = deque()
        self._best: Weights | None = None
        if any(saved):
            self._resume(saved)
        elif score is not None:
            self._best = self._copy_of_weights()

    def advance(self, until: Sequence[float]) -> Iterator[int]:
        """Takes each member to its step in `until`.

        Yields the number of steps just taken, whenever snapshots can be made.
        """
        log, last = self._log, self._checks[:, -1]
        ends = np.minimum(last, np.pad(until, (0, len(last) - len(until))))

        def going(counts: np.ndarray) -> np.ndarray:
            return np.where(self.stopped | (log.step >= ends), 0, counts).astype(np.int32)

        yield 0
        self._check()
        for planned, following in itertools.pairwise(self._chunks()):
            if not (counts := going(planned)).any():
                break
            self._states, totals = self._feeder.advance(self._states, log.step.copy(), counts)
            log.step[:] += counts
            self._read()
            self._feeder.expect(log.step.copy(), going(following))
            self._unread.append(functools.partial(self._add_losses, totals))
            yield int(counts.sum())
            self._check()
        self._read()

    def snapshots(self) -> Iterator[Snapshot]:
        self._read()
        ended = self.stopped | (self._last_checked() == self._checks[:, -1])
        finished = ended[: len(self._members)]
        states = None if finished.all() else _to_host(self._states)
        best = _to_host(self._weights() if self._best is None and finished.any() else self._best)
        for place, member in enumerate(self._members):
            log, weights, state = jax.tree.map(
                operator.itemgetter(place), (self._log, best, states)
            )
            count = len(member.checks)
            terms = {name: term[:count] for name, term in log.terms.items()}
            log = jax.tree.map(np.array, log._replace(history=log.history[:count], terms=terms))
            if finished[place]:
                values = [log.history[: log.checks, 1], *jax.tree.leaves(weights)]
                diverged = not all(np.isfinite(x).all() for x in values)
                yield Snapshot(*member.key, True, diverged, log, weights, None)
            else:
                weights = weights if member.validation else None
                yield Snapshot(*member.key, False, False, log, weights, state)

    def _resume(self, saved: Sequence[Snapshot | None]) -> None:
        fresh = _to_host(self._states)
        states = [jax.tree.map(operator.itemgetter(p), fresh) for p in range(len(self._checks))]
        best = list(map(Weights.of, states))
        for place, snapshot in enumerate(saved):
            if snapshot:
                states[place], best[place] = snapshot.state, snapshot.best or best[place]
                step, loss, checks, history, best_check, terms = snapshot.log
                self._log.step[place], self._log.loss[place] = step, loss
                self._log.checks[place], self._log.best_check[place] = checks, best_check
                self._log.history[place, :checks] = history[:checks]
                for name, term in terms.items():
                    self._term(name)[place, : checks + 1] = term[: checks + 1]
        self._states = self._program.layout.per_run(stack(states))
        if self._score is not None:
            self._best = self._program.layout.per_run(stack(best))

    def _last_checked(self) -> np.ndarray:
        checks = self._log.checks
        return np.where(checks > 0, self._checks[np.arange(len(checks)), checks - 1], 0)

    def _chunks(self) -> Iterator[np.ndarray]:
        """The steps of each chunk, without end. A feed stays together, so waits for any check."""
        places, feed = np.arange(len(self._checks)), self._feeder.feeds.feed
        checks = {one: np.unique(self._checks[feed == one]) for one in np.unique(feed)}
        stops = _table([checks[one] for one in feed], len(feed))
        steps = self._log.step.copy()
        while True:
            passed = (stops[:, :-1] <= steps[:, None]).sum(1)
            counts = np.clip(stops[places, passed] - steps, 0, self._program.chunk)
            steps = steps + counts
            yield counts

    def _check(self) -> None:
        """Starts to score the runs that have come to a check."""
        log = self._log
        upcoming = self._checks[np.arange(len(log.step)), log.checks]
        due = (log.step == upcoming) & (log.step > self._last_checked())
        if not due.any():
            return
        if self._score is None:
            self._unread.append(functools.partial(self._note, due, None, None))
        else:
            weights = self._copy_of_weights()  # The next chunk overwrites the states.
            scores = self._score(weights.variables, due)
            self._unread.append(functools.partial(self._note, due, scores, weights))

    def _read(self) -> None:
        while self._unread:
            self._unread.popleft()()

    def _add_losses(self, totals: Terms) -> None:
        self._feeder.verify()
        log, places = self._log, np.arange(len(self.stopped))
        sums = {name: np.where(self.stopped, 0, np.asarray(x)) for name, x in totals.items()}
        with np.errstate(invalid="ignore"):
            log.loss[:] += sums.pop("loss")
            for name, total in sums.items():
                self._term(name)[places, log.checks] += total

    def _term(self, name: str) -> np.ndarray:
        """Only a compiled step shows which terms there are."""
        return self._log.terms.setdefault(name, np.zeros(self._checks.shape))

    def _note(
        self, due: np.ndarray, scores: Callable[[], np.ndarray] | None, weights: Weights | None
    ) -> None:
        """Adds a check to the histories, and acts on it."""
        log, places = self._log, np.flatnonzero(due)
        steps = self._checks[places, log.checks[places]]
        rows = np.full((len(places), log.history.shape[2]), np.nan)
        rows[:, 0] = steps
        taken = steps - self._last_checked()[places]
        rows[:, 1] = log.loss[places] / taken
        for term in log.terms.values():
            term[places, log.checks[places]] /= taken
        if scores is not None:
            rows[:, 2:] = scores()[places]
        log.history[places, log.checks[places]] = rows

        # A tie goes to the later weights, and so does a run with nothing to compare them with.
        column = 2 + self._metric.reported.index(self._metric)
        merits = self._metric.sign * log.history[:, :, column]
        now, best = merits[places, log.checks[places]], merits[places, log.best_check[places]]
        improved = np.zeros(len(due), bool)
        improved[places] = np.isnan(best) | (now >= best)
        log.best_check[improved] = log.checks[improved]
        log.checks[places] += 1
        log.loss[places] = 0
        if weights is not None and improved.any():
            self._best = _choose(self._program, improved, weights, self._best or weights)

        for place, step, row in zip(places.tolist(), steps, rows, strict=True):
            if not np.isfinite(row[1]) or self._out_of_patience(place, step, merits[place]):
                self.stopped[place] = True
                log.step[place] = step
        for place, row in zip(places.tolist(), rows, strict=True):
            terms = {name: term[place, log.checks[place] - 1] for name, term in log.terms.items()}
            self._on_check(self._members[place], row, terms)

    def _out_of_patience(self, place: int, step: int, merits: np.ndarray) -> bool:
        """A tie is no improvement. It counts steps, so that a check at a rung hastens nothing."""
        if self._patience is None or np.isnan(merits).all():
            return False
        member = self._members[place]
        warm = member.run.training.warmup * member.steps
        waited = step - max(warm, self._checks[place, np.nanargmax(merits)])
        return bool(waited >= self._patience * member.check_interval)

    def _copy_of_weights(self) -> Weights:
        weights = self._weights()
        return _choose(self._program, np.ones(len(self.stopped), bool), weights, weights)

    def _weights(self) -> Weights:
        return Weights.of(self._states)


def _table(schedules: Sequence[np.ndarray], size: int) -> np.ndarray:
    """Each place's steps, and then its last one repeated, so that there is always a next."""
    table = np.zeros((size, max(map(len, schedules)) + 1), np.int64)
    for row, steps in zip(table, schedules, strict=False):
        row[: len(steps)] = steps
        row[len(steps) :] = steps[-1]
    return table


def _to_host(tree: chex.ArrayTree | None) -> chex.ArrayTree | None:
    # On a CPU, anything but a copy would be overwritten by the next chunk.
    return jax.tree.map(np.array, jax.device_get(tree))


@bounded_jit
def _choose(program: Program, first: chex.Array, a: Weights, b: Weights) -> Weights:
    return jax.tree.map(lambda a, b: jax.vmap(jnp.where)(first, a, b), a, b)
