"""Runs, and the jobs that their stages come to."""

import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from kdjax.errors import InputError
from kdjax.models import Model
from kdjax.training import optimizer as optimizers
from kdjax.training.stage import Problem, Stage, Targets
from kdjax.training.trained import Trained
from kdjax.training.validation import Validation


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """A setting, a seed and a split."""

    stages: Sequence[Stage]
    model: Model
    learning_rate: float
    batch_size: int
    epochs: int | None
    steps: int | None
    seed: int
    problem: Problem
    validation: Validation | None


@dataclasses.dataclass
class Outcome:
    """What became of a run. All but `stages` and `diverged` is about the latest stage."""

    stages: list[Trained] = dataclasses.field(default_factory=list)
    report: Any = None
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    best_step: int = 0
    scores: dict[str, float] = dataclasses.field(default_factory=dict)
    diverged: bool = False


class Job(NamedTuple):
    """One stage of one run."""

    run: Run
    outcome: Outcome
    stage: Stage
    targets: Targets
    positions: np.ndarray

    @property
    def epoch(self) -> int:
        return math.ceil(len(self.positions) / self.run.batch_size)

    @property
    def steps(self) -> int:
        run = self.run
        budget = optimizers.budget(len(self.positions), run.batch_size, run.epochs, run.steps)
        return int(self.stage.steps(budget, self.epoch))

    @property
    def validation(self) -> Validation | None:
        """Only the last stage trains the student, so only it is scored."""
        last = len(self.outcome.stages) == len(self.run.stages) - 1
        return self.run.validation if last else None

    @property
    def model(self) -> Model:
        return self.run.model.sized(self.targets.outputs or len(self.run.problem.classes))


def prepare_jobs(runs: Sequence[Run], outcomes: Sequence[Outcome], index: int) -> Iterator[Job]:
    """Stage `index` of every run that has one. Seeds share a first stage's targets."""
    prepared: dict[Hashable, tuple[Targets, np.ndarray]] = {}
    for run, outcome in zip(runs, outcomes, strict=True):
        if index >= len(run.stages) or outcome.diverged:
            continue
        stage, rows = run.stages[index], len(run.problem.labels)
        leaves, structure = jax.tree.flatten(stage)
        values = tuple(np.asarray(leaf).tobytes() for leaf in leaves)
        key = run if index else (run.problem, structure, values)
        if key not in prepared:
            targets = stage.prepare(run.problem, tuple(outcome.stages))
            name = type(stage).__name__
            if any(len(x) != rows for x in jax.tree.leaves((targets.arrays, targets.where))):
                raise ValueError(f"{name} must prepare an entry for each of the {rows} rows.")
            positions = np.arange(rows) if targets.where is None else np.flatnonzero(targets.where)
            if not len(positions):
                raise InputError(f"{name} has no row to train on: none has a label or an answer.")
            prepared[key] = targets, positions
        yield Job(run, outcome, stage, *prepared[key])


def compilation_key(job: Job) -> Hashable:
    leaves, structure = jax.tree.flatten((job.stage, job.targets.arrays))
    settings = len(jax.tree.leaves(job.stage))
    shapes = [np.shape(x) for x in leaves[:settings]] + [x.shape[1:] for x in leaves[settings:]]
    return job.model, job.run.batch_size, structure, tuple(shapes)
