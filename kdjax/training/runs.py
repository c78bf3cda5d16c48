"""Runs, and the jobs that their stages come to."""

import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from kdjax.checkpoint.shelf import Shelf
from kdjax.checkpoint.snapshots import Key
from kdjax.errors import InputError
from kdjax.models import Model
from kdjax.models.trained import Trained
from kdjax.training import optimizer as optimizers
from kdjax.training.stage import Problem, Stage, Targets
from kdjax.training.validation import Validation

_MOST_CHECKS = 100
_STEPS_BETWEEN_REPORTS = 200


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
    """What became of a run. All but `stages` and `diverged` is about the latest stage.

    Attributes:
        history: Columns with an entry for each check: "step", "train_loss" and the scores.
        best_check: The entry whose weights were kept.
    """

    stages: list[Trained] = dataclasses.field(default_factory=list)
    report: Any = None
    history: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    best_check: int = 0
    diverged: bool = False


class Job(NamedTuple):
    """One stage of one run. `number` is the run's place in the sweep."""

    stage_index: int
    number: int
    run: Run
    outcome: Outcome
    stage: Stage
    targets: Targets
    positions: np.ndarray

    @property
    def key(self) -> Key:
        return self.stage_index, self.number

    @property
    def epoch(self) -> int:
        return math.ceil(len(self.positions) / self.run.batch_size)

    @property
    def steps(self) -> int:
        run = self.run
        budget = optimizers.budget(len(self.positions), run.batch_size, run.epochs, run.steps)
        return int(self.stage.steps(budget, self.epoch))

    @property
    def check_interval(self) -> int:
        """The steps from one report to the next: whole epochs, if it validates."""
        unit = self.epoch if self.validation else _STEPS_BETWEEN_REPORTS
        return unit * math.ceil(self.steps / unit / _MOST_CHECKS)

    @property
    def validation(self) -> Validation | None:
        """Only the last stage trains the student, so only it is scored."""
        return self.run.validation if self.stage_index == len(self.run.stages) - 1 else None

    @property
    def model(self) -> Model:
        return self.run.model.sized(self.targets.outputs or len(self.run.problem.classes))


def prepare_jobs(
    runs: Sequence[Run], outcomes: Sequence[Outcome], index: int, shelf: Shelf
) -> Iterator[Job]:
    """Stage `index` of every run that has one. Seeds share a first stage's targets."""
    prepared: dict[Hashable, tuple[Targets, np.ndarray]] = {}
    for number, (run, outcome) in enumerate(zip(runs, outcomes, strict=True)):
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
            arrays, where, positions = jax.tree.map(shelf.put, (*targets[:2], positions))
            prepared[key] = targets._replace(arrays=arrays, where=where), positions
        yield Job(index, number, run, outcome, stage, *prepared[key])


def compilation_key(job: Job) -> Hashable:
    leaves, structure = jax.tree.flatten((job.stage, job.targets.arrays))
    settings = len(jax.tree.leaves(job.stage))
    shapes = [np.shape(x) for x in leaves[:settings]] + [x.shape[1:] for x in leaves[settings:]]
    return job.model, job.run.batch_size, structure, tuple(shapes)
