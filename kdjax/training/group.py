"""Trains one group of runs through one stage: chunks of steps, with checks between them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from kdjax.training import validation
from kdjax.training.program import Feeder, Program
from kdjax.training.progress import Progress
from kdjax.training.runs import Job
from kdjax.training.trained import Trained
from kdjax.training.update import State

_MOST_CHECKS = 100
_STEPS_BETWEEN_REPORTS = 200


class _Check(NamedTuple):
    """Where a group stood, and each chunk's summed losses since the check before."""

    step: int
    losses: list[Any]
    scores: dict[str, np.ndarray]


def train_group(
    jobs: Sequence[Job], program: Program, feeder: Feeder, states: State, metric: str, bar: Progress
) -> None:
    """Fills in each job's outcome. The group's lanes past `jobs` only even out the devices."""
    steps = np.array([job.steps for job in jobs])
    held = [job.validation for job in jobs] + [None] * (program.layout.group_size - len(jobs))
    row_shape = jobs[0].run.problem._data.rows.values.shape[1:]
    best, done, previous, checks = None, 0, None, []

    for check in _checks(jobs):
        losses = []
        while done < check:
            count = min(program.chunk, check - done)
            states, loss = feeder.advance(states, count)
            # Staying one chunk ahead keeps the device busy, and the bar and Ctrl-C prompt.
            jax.block_until_ready(previous)
            losses.append(previous := loss)
            bar.advance(np.clip(steps - done, 0, count).sum())
            done += count
        scores = validation.score(feeder, states.variables, held, row_shape, metric)
        latest = validation.Best((states.variables, states.extra), np.full(len(held), done), scores)
        best = validation.keep_best(best, latest, metric) if any(held) else latest
        checks.append(_Check(done, losses, scores))

    assert best is not None
    _record_history(jobs, checks)
    _finish(jobs, program, best)


def _checks(jobs: Sequence[Job]) -> list[int]:
    """The steps after which a group reports: whole epochs of its longest run, if it validates."""
    longest = max(jobs, key=lambda job: job.steps)
    unit = longest.epoch if any(job.validation for job in jobs) else _STEPS_BETWEEN_REPORTS
    interval = unit * math.ceil(longest.steps / unit / _MOST_CHECKS)
    return [*range(interval, longest.steps, interval), longest.steps]


def _record_history(jobs: Sequence[Job], checks: Sequence[_Check]) -> None:
    totals = [np.sum(jax.device_get(check.losses), axis=0).tolist() for check in checks]
    for lane, job in enumerate(jobs):
        history, before, steps = [], 0, job.steps
        for check, total in zip(checks, totals, strict=True):
            if (step := min(check.step, steps)) > before:
                record = {"step": step, "train_loss": total[lane] / (step - before)}
                history.append(record | _scores(check.scores, lane))
            before = step
        job.outcome.history = history


def _finish(jobs: Sequence[Job], program: Program, best: validation.Best) -> None:
    leaves, structure = jax.tree.flatten(jax.device_get(best.weights))
    for lane, job in enumerate(jobs):
        outcome, weights = job.outcome, [np.array(leaf[lane]) for leaf in leaves]
        variables, extra = jax.tree.unflatten(structure, weights)
        outcome.stages.append(Trained(program.model, variables, job.run.problem.scaling, extra))
        outcome.best_step = min(int(best.step[lane]), outcome.history[-1]["step"])
        outcome.scores = _scores(best.scores, lane)
        outcome.report = job.targets.report
        losses = np.array([record["train_loss"] for record in outcome.history])
        outcome.diverged = not all(np.isfinite(values).all() for values in (losses, *weights))


def _scores(scores: dict[str, np.ndarray], lane: int) -> dict[str, float]:
    return {f"val_{name}": float(values[lane]) for name, values in scores.items()}
