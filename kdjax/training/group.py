"""Trains one group of runs through one stage: chunks of steps, with checks between them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kdjax.checkpoint import snapshots
from kdjax.checkpoint.snapshots import Snapshot
from kdjax.training import validation
from kdjax.training.metrics import METRICS
from kdjax.training.program import Feeder, Program
from kdjax.training.runs import Job
from kdjax.training.step import State


class Log(NamedTuple):
    """What the host notes of each run, as `[runs, ...]`.

    Attributes:
        step: Steps taken.
        loss: The summed losses since the last check.
        checks: Checks made.
        history: For each check its step, its mean training loss, and each validation score.
        best_check: The check whose weights are kept.
    """

    step: np.ndarray
    loss: np.ndarray
    checks: np.ndarray
    history: np.ndarray
    best_check: np.ndarray


class Group:
    """Each run keeps its own pace, so it is checked at the same steps in any company.

    A round takes every run to its next check. The lanes past `jobs` only even out the devices.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        program: Program,
        feeder: Feeder,
        states: State,
        *,
        metric: str,
        most_checks: int,
    ):
        self._jobs, self._program, self._feeder, self._metric = jobs, program, feeder, metric
        lanes, columns = program.layout.group_size, 2 + len(validation.metric_names(metric))
        idle = [0] * (lanes - len(jobs))
        self._steps = np.array([job.steps for job in jobs] + idle, np.int32)
        self._interval = np.array([job.check_interval for job in jobs] + idle, np.int64)
        self._held = [job.validation for job in jobs] + [None] * len(idle)
        zeros = np.zeros(lanes, np.int32)
        history = np.full((lanes, most_checks, columns), np.nan)
        self._log = Log(zeros.copy(), np.zeros(lanes), zeros.copy(), history, zeros.copy())
        self._states, self._best, self._losses = states, None, list[Any]()
        if any(self._held):
            self._keep(np.ones(lanes, bool))

    def restore(self, saved: Sequence[Snapshot | None]) -> None:
        """Takes each job that has a snapshot up from there."""
        if not any(saved):
            return
        arrays = snapshots.flatten(self._whole())
        for lane, snapshot in enumerate(saved):
            if snapshot:
                for name, array in arrays.items():
                    array[lane] = snapshots.entry(snapshot, name, array.shape[1:])
        whole = snapshots.unflatten(self._whole(), arrays)
        self._log = whole["log"]
        self._states, self._best = self._program.layout.per_run((whole["state"], whole["best"]))

    def train(self) -> Iterator[int]:
        """Yields the number of steps taken, whenever a snapshot can be made."""
        log = self._log
        yield int(log.step.sum())
        while (due := log.checks * self._interval < self._steps).any():
            stop = np.minimum((log.checks + 1) * self._interval, self._steps)
            while (counts := np.minimum(stop - log.step, self._program.chunk)).any():
                counts = counts.astype(np.int32)
                self._states, loss = self._feeder.advance(self._states, log.step.copy(), counts)
                # Staying one chunk ahead keeps the device busy, and the bar and Ctrl-C prompt.
                self._add_losses()
                self._losses.append(loss)
                log.step[:] += counts
                yield int(counts.sum())
            self._check(due)

    def running(self) -> Iterator[Snapshot]:
        self._add_losses()
        return self._snapshots(snapshots.flatten(self._whole()), finished=False)

    def finished(self) -> Iterator[Snapshot]:
        best = self._weights() if self._best is None else self._best
        weights, log = snapshots.flatten({"best": best}), self._log
        losses = np.where(np.isnan(log.history[..., 0]), 0, log.history[..., 1])
        finite = [np.isfinite(x).reshape(len(x), -1).all(1) for x in (losses, *weights.values())]
        arrays = {"diverged": ~np.all(finite, 0), **snapshots.flatten({"log": log}), **weights}
        return self._snapshots(arrays, finished=True)

    def _check(self, due: np.ndarray) -> None:
        row_shape = self._jobs[0].run.problem._data.rows.values.shape[1:]
        shape = (self._program.layout.scored_rows, *row_shape)
        scores = validation.score(
            self._feeder, self._states.variables, self._held, shape, self._metric
        )
        self._add_losses()
        log, lanes = self._log, np.flatnonzero(due)
        steps = (log.step - log.checks * self._interval)[lanes]
        row = [log.step[lanes], log.loss[lanes] / steps, *(s[lanes] for s in scores.values())]
        log.history[lanes, log.checks[lanes]] = np.transpose(row)

        # Ties go to the later weights, and so does a run with nothing to compare.
        best = log.history[np.arange(len(due)), log.best_check, 2 + [*scores].index(self._metric)]
        sign = METRICS[self._metric].sign
        improved = due & ~(sign * scores[self._metric] < sign * best)
        log.best_check[improved] = log.checks[improved]
        log.checks[lanes] += 1
        log.loss[lanes] = 0
        if self._best is not None:
            self._keep(improved)

    def _keep(self, lanes: np.ndarray) -> None:
        weights = self._weights()
        self._best = _choose(lanes, weights, weights if self._best is None else self._best)

    def _add_losses(self) -> None:
        while self._losses:
            with np.errstate(invalid="ignore"):
                self._log.loss[:] += np.asarray(self._losses.pop())

    def _weights(self) -> dict[str, Any]:
        return {"variables": self._states.variables, "extra": self._states.extra}

    def _whole(self) -> dict[str, Any]:
        return {"log": self._log, "state": self._states, "best": self._best}

    def _snapshots(self, arrays: snapshots.Arrays, *, finished: bool) -> Iterator[Snapshot]:
        stages, runs = np.array([job.key for job in self._jobs], np.int32).T
        names = {"stage": stages, "run": runs, "finished": np.full(len(runs), finished)}
        return snapshots.unstack(names | arrays, len(runs))


@jax.jit
def _choose(first: Any, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda a, b: jax.vmap(jnp.where)(first, a, b), a, b)
