"""Trains one group of runs in one stage: chunks of steps, with checks between them."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from kdjax.checkpoint.snapshots import Log, Snapshot
from kdjax.runtime import bounded_jit
from kdjax.training import metrics
from kdjax.training.feeders import Feeder, stack
from kdjax.training.options import Options
from kdjax.training.program import Program
from kdjax.training.runs import RunStage
from kdjax.training.step import State


class Weights(NamedTuple):
    """The part of a `State` that outlasts its training."""

    variables: chex.ArrayTree
    extra: chex.ArrayTree | None


class Group:
    """Runs that share a `vmap`. Each keeps its own pace, so its company changes nothing.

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
        states: State,
        saved: Sequence[Snapshot | None],
        options: Options,
        on_check: Callable[[RunStage, np.ndarray], None],
    ):
        """Starts from `states`, or for a member that has one, from its `saved` snapshot.

        `on_check` gets a member and each new row of its history.
        """
        self._members, self._program, self._feeder = members, program, feeder
        self._metric, self._patience, self._on_check = options.metric, options.patience, on_check
        size = program.layout.group_size
        self.stopped = np.zeros(size, bool)
        self._held = [member.validation for member in members] + [None] * (size - len(members))
        # Each run's checks, and then its last one repeated, so that there is always a next one.
        schedules = [member.checks for member in members]
        self._checks = np.zeros((size, max(map(len, schedules)) + 1), np.int64)
        for place, steps in enumerate(schedules):
            self._checks[place] = np.pad(steps, (0, self._checks.shape[1] - len(steps)), "edge")

        step, checks, best_check = np.zeros((3, size), np.int32)
        columns = 2 + len(self._metric.reported)
        history = np.full((size, self._checks.shape[1] - 1, columns), np.nan)
        self._log = Log(step, np.zeros(size), checks, history, best_check)
        self._states, self._losses = states, list[jax.Array]()
        self._best: Weights | None = None
        if any(saved):
            self._resume(saved)
        elif any(self._held):
            self._keep(np.ones(size, bool))

    def advance(self, until: Sequence[float]) -> Iterator[int]:
        """Takes each member to its step in `until`, by rounds that end at each one's next check.

        Yields the number of steps just taken, whenever snapshots can be made.
        """
        log, places = self._log, np.arange(len(self._checks))
        goals = np.pad(until, (0, len(places) - len(until)))
        yield 0
        while True:
            check = self._checks[places, log.checks]
            stop = np.where(self.stopped, 0, np.minimum(check, goals))
            while (counts := np.clip(stop - log.step, 0, self._program.chunk)).any():
                counts = counts.astype(np.int32)
                self._states, loss = self._feeder.advance(self._states, log.step.copy(), counts)
                # Staying one chunk ahead keeps the device busy, and the bar and Ctrl-C prompt.
                self._add_losses()
                self._losses.append(loss)
                log.step[:] += counts
                yield int(counts.sum())
            if not (due := (log.step == check) & (log.step > self._last_checked())).any():
                return
            self._check(due)

    def snapshots(self) -> Iterator[Snapshot]:
        self._add_losses()
        finished = (self.stopped | (self._last_checked() == self._checks[:, -1]))[
            : len(self._members)
        ]
        states = None if finished.all() else _to_host(self._states)
        best = _to_host(self._weights() if self._best is None and finished.any() else self._best)
        for place, member in enumerate(self._members):
            log, weights, state = jax.tree.map(
                operator.itemgetter(place), (self._log, best, states)
            )
            log = Log(*map(np.array, log._replace(history=log.history[: len(member.checks)])))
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
        best = [Weights(state.variables, state.extra) for state in states]
        for place, snapshot in enumerate(saved):
            if snapshot:
                states[place], best[place] = snapshot.state, snapshot.best or best[place]
                step, loss, checks, history, best_check = snapshot.log
                self._log.step[place], self._log.loss[place] = step, loss
                self._log.checks[place], self._log.best_check[place] = checks, best_check
                self._log.history[place, :checks] = history[:checks]
        self._states = self._program.layout.per_run(stack(states))
        if any(self._held):
            self._best = self._program.layout.per_run(stack(best))

    def _last_checked(self) -> np.ndarray:
        checks = self._log.checks
        return np.where(checks > 0, self._checks[np.arange(len(checks)), checks - 1], 0)

    def _check(self, due: np.ndarray) -> None:
        scores = metrics.score(
            lambda index: np.asarray(self._feeder.logits(self._states.variables, index)),
            [held if now else None for held, now in zip(self._held, due, strict=True)],
            self._metric.reported,
            self._program.scored_rows,
        )
        self._add_losses()
        log, places = self._log, np.flatnonzero(due)
        mean_loss = log.loss[places] / (log.step - self._last_checked())[places]
        rows = np.column_stack([log.step[places], mean_loss, scores[places]])
        log.history[places, log.checks[places]] = rows

        # A tie goes to the later weights, and so does a run with nothing to compare them with.
        column = 2 + self._metric.reported.index(self._metric)
        merits = self._metric.sign * log.history[:, :, column]
        now, best = merits[places, log.checks[places]], merits[places, log.best_check[places]]
        improved = np.isin(np.arange(len(due)), places[np.isnan(best) | (now >= best)])
        log.best_check[improved] = log.checks[improved]
        log.checks[places] += 1
        log.loss[places] = 0
        if self._best is not None and improved.any():
            self._keep(improved)
        for place, row in zip(map(int, places), rows, strict=True):
            diverged = not np.isfinite(row[1])
            self.stopped[place] = diverged or self._out_of_patience(place, merits[place])
            self._on_check(self._members[place], row)

    def _out_of_patience(self, place: int, merits: np.ndarray) -> bool:
        """A tie is no improvement. It counts steps, so that a check at a rung hastens nothing."""
        if self._patience is None or np.isnan(merits).all():
            return False
        waited = self._log.step[place] - self._checks[place, np.nanargmax(merits)]
        return bool(waited >= self._patience * self._members[place].check_interval)

    def _keep(self, places: np.ndarray) -> None:
        weights = self._weights()
        self._best = _choose(self._program, places, weights, self._best or weights)

    def _add_losses(self) -> None:
        while self._losses:
            with np.errstate(invalid="ignore"):
                self._log.loss[:] += np.asarray(self._losses.pop())

    def _weights(self) -> Weights:
        return Weights(self._states.variables, self._states.extra)


def _to_host(tree: chex.ArrayTree | None) -> chex.ArrayTree | None:
    # On a CPU, anything but a copy would be overwritten by the next chunk.
    return jax.tree.map(np.array, jax.device_get(tree))


@bounded_jit
def _choose(program: Program, first: chex.Array, a: Weights, b: Weights) -> Weights:
    return jax.tree.map(lambda a, b: jax.vmap(jnp.where)(first, a, b), a, b)
