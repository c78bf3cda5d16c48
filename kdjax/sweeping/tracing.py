"""Traces the user's own losses on stand-in answers, so that a slip shows before any is paid for."""

import warnings

import jax
import numpy as np

from kdjax.errors import InputError
from kdjax.models import dropout
from kdjax.models.trained import Trained
from kdjax.sweeping.grid import Setting
from kdjax.sweeping.plan import Plan, with_runs
from kdjax.teachers.answers import Answers
from kdjax.training import schedules
from kdjax.training.optimizer import default_batch_size
from kdjax.training.recipe import Hyperparameters, Recipe, RunState
from kdjax.training.runs import Examples, Run, RunStage
from kdjax.training.stage import Stage, Targets
from kdjax.training.step import Batch

_FEW_ROWS = 64
#: What no stand-in for the number of classes can cause.
_SLIPS = (NameError, AttributeError)


def trace_losses(plan: Plan) -> None:
    """Raises what the first step of a stage of the user's would."""
    kinds: dict[object, Setting] = {}
    for setting in plan.settings:
        stages = list(setting.method.stages())
        if any(map(_is_users, stages)):
            scheduled = tuple(map(callable, jax.tree.leaves(stages)))
            structure = jax.tree.structure((stages, setting.training.ema))
            kinds.setdefault((dropout.family(setting.model), structure, scheduled), setting)
    for setting in kinds.values():
        for index, stage in enumerate(setting.method.stages()):
            error = _fault(plan, setting, index) if _is_users(stage) else None
            if error is not None and (plan.classes or isinstance(error, _SLIPS)):
                name = type(stage).__name__
                error.add_note(f"Raised as {name} was traced, before any teacher was asked.")
                raise error


def _is_users(stage: Stage) -> bool:
    return not type(stage).__module__.startswith("kdjax.")


def _fault(plan: Plan, setting: Setting, index: int) -> Exception | None:
    """A failure counts only if it outlasts ever truer stand-ins.

    Most losses need no targets, so `prepare`, which may be slow, is called only if that fails.
    """
    train = plan.dataset.splits[0].train
    few = train[:: -(-len(train) // _FEW_ROWS)]
    batch_size = min(setting.training.batch_size or default_batch_size(len(train)), len(train))
    _check_prepares(plan, setting, index, few)
    error = None
    for rows, prepares in (few, False), (few, True), (train, True):
        with warnings.catch_warnings(action="ignore"):
            try:
                run = _stand_in(plan, setting, rows)
                targets = _prepared(run, index) if prepares else Targets()
            except Exception:  # It may need real answers, so only a name that is unknown counts.
                error = error if type(error) is NameError else None
                continue
            try:
                _trace(run, index, targets, batch_size)
                return None
            except Exception as failure:
                error = failure
    return error


def _check_prepares(plan: Plan, setting: Setting, index: int, rows: np.ndarray) -> None:
    """Refuses a schedule for a setting that `prepare` reads."""
    if not schedules.among(stage := setting.method.stages()[index]):
        return
    try:
        with warnings.catch_warnings(action="ignore"), schedules.unread(stage):
            _prepared(_stand_in(plan, setting, rows), index)
    except Exception as error:  # It may need real answers.
        if isinstance(error, InputError) and isinstance(error.__cause__, TypeError):
            raise


def _stand_in(plan: Plan, setting: Setting, train: np.ndarray) -> Run:
    """A run on the rows `train`, about which each teacher finds its classes equally likely."""
    answers = None
    if plan.asks or plan.options.metric.asks_teachers:
        count, taught = len(plan.classes) or 2, plan.queries.taught.values()
        columns = [plan.dataset.classes.indices(own, "") or range(count) for own in taught]
        even = [np.full((1, len(own)), 1 / len(own), np.float32) for own in columns]
        answers = Answers.align(even, columns, count)
        shape = (len(plan.dataset.labels), answers.probs.shape[1])
        answers = answers.replace(probs=np.broadcast_to(answers.probs, shape))
    return with_runs(plan.with_classes(answers).alone(setting, train), answers).runs[0]


def _prepared(run: Run, index: int) -> Targets:
    """The targets of the stage `index`, after earlier stages that left only zeros."""
    earlier: list[Trained] = []
    for number, stage in enumerate(run.stages[:index]):
        targets = stage.prepare(run.problem, earlier)
        shapes = _trace(run, number, targets, batch_size=2)
        weights = (shapes.variables, shapes.extra)
        variables, extra = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), weights)
        model = run.model.sized(targets.outputs or len(run.problem.classes))
        earlier.append(Trained(model, variables, run.problem.scaling, extra))
    return run.stages[index].prepare(run.problem, earlier)


def _trace(run: Run, index: int, targets: Targets, batch_size: int) -> RunState:
    """The shapes of the state after one step."""
    problem, first = run.problem, np.zeros(batch_size, int)
    outputs = targets.outputs or len(problem.classes)
    member = RunStage(run, index, Examples(problem.index, problem.labels, None, outputs, None))
    recipe = Recipe.of([member], member.model)
    columns = (problem.labels, problem._answers, targets.arrays, problem.lengths)
    labels, answers, arrays, lengths = jax.tree.map(lambda x: np.asarray(x)[first], columns)
    batch = Batch(
        problem.lazy_x[first], np.ones(batch_size, bool), labels, answers, arrays, lengths
    )

    def first_step(numbers: Hyperparameters, batch: Batch) -> RunState:
        batch = batch._replace(x=problem.scaling(batch.x))
        return recipe.step(numbers, recipe.init(numbers, batch), batch)[0]

    return jax.eval_shape(first_step, recipe.numbers(member), batch)
