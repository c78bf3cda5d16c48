"""Runs, and what each of their stages trains on."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import chex
import jax
import numpy as np

from kdjax.augment import Pipeline
from kdjax.checkpoint.snapshots import Key
from kdjax.checkpoint.spill import Spill
from kdjax.errors import InputError
from kdjax.models import Model, dropout
from kdjax.models.trained import Trained
from kdjax.problem.splits import Validation
from kdjax.training.optimizer import Training, default_batch_size
from kdjax.training.stage import Problem, Stage

_MOST_CHECKS = 100
_INVENTED_A_REAL = 8
_STEPS_BETWEEN_REPORTS = 200


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """A setting, a split and a seed. `number` is its row in the sweep's table.

    Attributes:
        rungs: Shares of its last stage's steps at which it is checked, to be pruned or not.
        pipeline: What transforms its batches on the device.
    """

    number: int
    setting: int
    split: Hashable
    seed: int
    stages: Sequence[Stage]
    model: Model
    training: Training
    problem: Problem
    validation: Validation | None
    rungs: Sequence[float] = ()
    pipeline: Pipeline | None = None

    @property
    def batch_size(self) -> int:
        # A large pool with few answers holds little to learn, which small batches suit.
        return self.training.batch_size or default_batch_size(int(np.sum(~self.problem.unasked)))


class Outcome(NamedTuple):
    """What became of a run, in the last stage that it reached.

    Attributes:
        trained: The model with the weights that were kept.
        history: Columns with an entry for each check: "step", "train_loss", scores and terms.
        best_check: The entry whose weights were kept.
        report: What the stage found as it prepared its targets.
        planned_steps: The steps that it takes if nothing stops it early.
        pruned: Whether it was left unfinished.
    """

    trained: Trained
    history: dict[str, np.ndarray]
    best_check: int
    diverged: bool
    report: object
    planned_steps: int
    pruned: bool


class Weighted(NamedTuple):
    """A stage's targets, with the rows' sample weights. The stage sees only the targets."""

    targets: chex.ArrayTree | None
    weights: chex.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """What a stage trains on. Runs that prepare the same share one.

    Attributes:
        rows: Indices into the sweep's rows.
        labels: The label of each.
        targets: What the stage prepared for each, `Weighted` if the rows have weights.
        outputs: The model's number of logits.
    """

    rows: np.ndarray
    labels: np.ndarray
    targets: chex.ArrayTree | None
    outputs: int
    report: object

    @functools.cached_property
    def digest(self) -> bytes:
        """Equal for equal rows, whatever their targets."""
        return hashlib.sha256(self.rows.tobytes()).digest()

    @classmethod
    def prepare(
        cls, stage: Stage, problem: Problem, earlier: Sequence[Trained], spill: Spill
    ) -> "Examples":
        targets, name = stage.prepare(problem, earlier), type(stage).__name__
        count = len(problem.labels)
        if any(len(x) != count for x in jax.tree.leaves((targets.arrays, targets.where))):
            raise ValueError(f"{name} must prepare an entry for each of the {count} rows.")
        chosen = np.arange(count) if targets.where is None else np.flatnonzero(targets.where)
        if not len(chosen):
            raise InputError(f"{name} has no row to train on: none has a label or an answer.")
        chosen, arrays = _with_enough_real(chosen, problem.invented), targets.arrays
        if (weights := problem.sample_weight) is not None:
            arrays = Weighted(arrays, np.float32(weights / weights[chosen].mean()))
        columns = (problem.index, problem.labels, arrays)
        rows, labels, arrays = jax.tree.map(lambda x: spill.put(np.asarray(x)[chosen]), columns)
        return cls(rows, labels, arrays, targets.outputs or len(problem.classes), targets.report)


def _with_enough_real(chosen: np.ndarray, invented: np.ndarray) -> np.ndarray:
    """Repeats the real rows, lest they and their labels be lost among the invented."""
    real, others = chosen[~invented[chosen]], chosen[invented[chosen]]
    repeats = len(others) // (_INVENTED_A_REAL * max(len(real), 1))
    return np.concatenate([np.tile(real, max(repeats, 1)), others])


@dataclasses.dataclass(frozen=True, eq=False)
class RunStage:
    """One stage of one run, which is the unit that the engine trains and saves."""

    run: Run
    index: int
    examples: Examples

    @property
    def key(self) -> Key:
        return self.index, self.run.number

    @property
    def stage(self) -> Stage:
        return self.run.stages[self.index]

    @functools.cached_property
    def model(self) -> Model:
        return self.run.model.sized(self.examples.outputs)

    @property
    def is_last(self) -> bool:
        return self.index == len(self.run.stages) - 1

    @property
    def validation(self) -> Validation | None:
        """Only the last stage trains the student, so only it is scored."""
        return self.run.validation if self.is_last else None

    @property
    def epoch(self) -> int:
        return math.ceil(len(self.examples.rows) / self.run.batch_size)

    @functools.cached_property
    def steps(self) -> int:
        return int(self.stage.steps(self.run.training.budget(self.epoch), self.epoch))

    @property
    def check_interval(self) -> int:
        """The steps from one check to the next: whole epochs, if it validates."""
        unit = self.epoch if self.validation else _STEPS_BETWEEN_REPORTS
        return unit * math.ceil(self.steps / unit / _MOST_CHECKS)

    @functools.cached_property
    def checks(self) -> np.ndarray:
        """The steps at which it is checked. They do not depend on any other run."""
        regular = np.arange(0, self.steps, self.check_interval)[1:]
        rungs = [rung_step(self.steps, share) for share in self.run.rungs if self.is_last]
        return np.union1d(regular, [*rungs, self.steps])

    def check_outputs(self) -> None:
        outputs, classes = self.examples.outputs, len(self.run.problem.classes)
        if self.is_last and outputs != classes:
            raise InputError(
                f"{type(self.stage).__name__} trains the student, which needs a logit for each of "
                f"the {classes} classes, but its Targets have outputs={outputs}."
            )

    def goal(self, until: float) -> float:
        """Its first check from the share `until` of the student's steps; infinity for the end."""
        step = self.checks[np.searchsorted(self.checks, rung_step(self.steps, until))]
        return int(step) if self.is_last and step < self.steps else math.inf

    @property
    def source(self) -> Hashable:
        """Stages of one kind and source get the same rows at each step, changed alike."""
        return (
            self.run.seed,
            self.examples.digest,
            self.run.problem,
            *jax.tree.leaves(self.run.pipeline),
        )

    @functools.cached_property
    def row(self) -> jax.ShapeDtypeStruct:
        """A batch of one row, as its model gets it."""
        problem = self.run.problem
        shape = problem.encoder.model_shape(steps=problem.lazy_x.shape[1])
        return jax.ShapeDtypeStruct((1, *shape), problem.encoder.dtype)

    @property
    def kind(self) -> Hashable:
        """Stages of one kind share a compilation, as far as their models can."""
        run, training = self.run, self.run.training
        settings, structure = jax.tree.flatten((self.stage, run.problem.scaling, training.ema))
        targets, target_structure = jax.tree.flatten(self.examples.targets)
        shapes = (*map(np.shape, settings), *(x.shape[1:] for x in targets))
        structures = structure, target_structure, jax.tree.structure(run.pipeline)
        optimizer = training.optimizer, training.static_arguments, *training.traced_arguments
        model = dropout.family(run.model), self.examples.outputs
        return model, optimizer, run.batch_size, structures, shapes


def rung_step(steps: int, share: float) -> int:
    return max(1, round(share * steps))
