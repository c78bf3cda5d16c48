"""From settings and a data set to runs, with every check that needs no teacher's answer."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from kdjax.checkpoint.journal import Journal
from kdjax.errors import InputError, warn
from kdjax.methods import TC, check_suits
from kdjax.models import Model
from kdjax.models.catalogue import MODELS, check_reads
from kdjax.models.tabular import Tabular
from kdjax.problem.classes import UNLABELLED, Classes, ClassName
from kdjax.problem.dataset import Dataset
from kdjax.problem.encoder import Encoder
from kdjax.problem.rows import RawRows, count_rows, warn_if_channels_first
from kdjax.problem.splits import Split, Validation
from kdjax.sweeping.grid import Setting, check_size
from kdjax.sweeping.selection import Selection
from kdjax.teachers.answers import Answers
from kdjax.teachers.queries import Queries
from kdjax.training.metrics import Asked
from kdjax.training.options import Options, whole_number
from kdjax.training.runs import Run
from kdjax.training.stage import Problem

Augment = Callable[[RawRows, np.random.Generator], RawRows]


class Budget(NamedTuple):
    """The most rows that each teacher is sent, and the user's way to invent some, if any."""

    queries: int
    invent: Augment | None

    @classmethod
    def of(cls, queries: int | None, invent: Augment | None) -> Self | None:
        if invent is not None and not callable(invent):
            raise InputError(f"invent must be a function of some rows and an rng, not {invent!r}.")
        if (count := whole_number("queries", queries, least=1)) is not None:
            return cls(count, invent)
        if invent is not None:
            raise InputError("invent= needs queries=, the most rows that a teacher may be sent.")
        return None


class Plan(NamedTuple):
    """What a sweep sets out to do. It has `answers` and `runs` once the teachers were asked.

    `dataset` and `options` are those of the `selection`, with its rows held out and its metric.
    """

    selection: Selection
    dataset: Dataset
    queries: Queries
    settings: Sequence[Setting]
    options: Options
    augment: Augment | None
    budget: Budget | None = None
    answers: Answers | None = None
    runs: Sequence[Run] = ()

    @property
    def grouped(self) -> bool:
        return self.selection.groups is not None

    @property
    def asks(self) -> bool:
        """Whether some method needs the teachers' answers."""
        return bool(self.queries.teachers) and any(s.method.asks_teachers for s in self.settings)

    @property
    def size(self) -> int:
        return len(self.settings) * len(self.dataset.split_numbers)

    @property
    def exact_dataset(self) -> Dataset:
        """The data set with an origin, if it needs one."""
        shape = self.dataset.rows.values.shape[1:]
        per_feature = all(setting.model.has_feature_axis(shape) for setting in self.settings)
        return self.dataset.with_origin(per_feature=per_feature)

    @property
    def classes(self) -> tuple[ClassName, ...]:
        return self.dataset.classes.names

    @property
    def teacher_names(self) -> tuple[str, ...]:
        return tuple(self.queries.teachers)

    @property
    def seeds(self) -> list[int]:
        return list(dict.fromkeys(seed for _, seed in self.dataset.split_numbers))

    def with_classes(self, count: int) -> Self:
        """Numbers the classes, if neither the labels nor the teachers have named any."""
        classes = self.dataset.classes if self.classes else Classes(range(count), ())
        if len(classes.names) < 2:
            raise InputError(f"A student needs two or more classes, not {classes.names}.")
        if self.classes:
            return self
        return self._replace(dataset=dataclasses.replace(self.dataset, classes=classes))

    def point(self, run: Run) -> dict[str, object]:
        """The values of the grid that `run` has, as the user wrote them."""
        setting = self.settings[run.setting]
        return {"method": setting.method.name} | setting.point

    def label(self, run: Run) -> dict[str, object]:
        """Its point, split and seed."""
        split = {} if run.split is None else {"split": run.split}
        return self.point(run) | split | {"seed": run.seed}


def make_plan(
    selection: Selection,
    queries: Queries,
    settings: Sequence[Setting],
    augment: Augment | None = None,
    budget: Budget | None = None,
) -> Plan:
    """Refuses whatever does not go together, and holds out rows if a setting must be chosen."""
    dataset, metric = selection.dataset, selection.metric(len(settings))
    check_size(runs := len(settings) * len(dataset.split_numbers))
    data_parallel = selection.options.data_parallel and runs == 1
    options = selection.options._replace(metric=metric, data_parallel=data_parallel)
    settings = [s._replace(model=_suited(s.model, dataset.encoder)) for s in settings]
    for sequential in {setting.model.reads_lengths for setting in settings}:
        warn_if_channels_first(dataset.rows, sequential=sequential)
    fewest_labels = min(len(split.labelled) for split in dataset.splits)
    for setting in settings:
        check_suits(setting.method, teachers=len(queries.teachers), labels=fewest_labels)
        _check_model(setting, dataset, teachers=len(queries.teachers))

    if metric.asks_teachers and not queries.teachers:
        raise InputError("metric='agreement' is with the teachers, and there are none.")
    if metric.asks_teachers and dataset.validation is not None:
        queries.check_live("the validation data. Put those rows in x, and name them in splits=")
    dataset = selection.held_out(len(settings))
    selection.check(dataset, len(settings))

    plan = Plan(selection, dataset, queries, settings, options, augment, budget)
    if augment is not None and (dataset.encoder.ragged or dataset.encoder.feature_names):
        raise InputError("augment needs x to be an array.")
    if augment is not None and plan.asks:
        queries.check_live("augmented rows")
    return plan if budget is None else _with_checked_budget(plan)


def _with_checked_budget(plan: Plan) -> Plan:
    if not plan.queries.teachers:
        raise InputError("queries= limits the questions to the teachers, and there are none.")
    plan.queries.check_live("the rows that queries= chooses or invents. Leave queries= out")
    if plan.augment is not None and plan.asks:
        raise InputError(
            "augment= asks the teachers about every batch, which no budget of queries= can hold. "
            "Pass that function as invent= instead."
        )
    if plan.asks or plan.options.metric.asks_teachers:
        return plan
    warn("queries= is not used: no method here asks the teachers.")
    return plan._replace(budget=None)


def with_answers(plan: Plan, journal: Journal) -> Plan:
    """Asks about the rows that a method or the metric needs, unless the journal has the answers."""
    dataset, queries, answers = plan.dataset, plan.queries, None
    needed = [dataset.training_rows] if plan.asks else []
    needed += [dataset.held_out_rows] if plan.options.metric.asks_teachers else []
    if len(index := np.unique(np.concatenate([np.empty(0, int), *needed]))):
        # The journal numbers the rows as the user does, and those of `validation` after them.
        given, count = count_rows(dataset.x), len(dataset.all_rows.values)
        rows = np.append(dataset.source_rows, given + np.arange(count - len(dataset.labels)))

        def ask(rows: np.ndarray) -> list[np.ndarray]:
            parts = (
                (dataset.x, rows[rows < given]),
                (dataset.validation_x, rows[rows >= given] - given),
            )
            blocks = [queries.ask(x, own, dataset.classes) for x, own in parts if len(own)]
            return list(map(np.concatenate, zip(*blocks, strict=True)))

        def change(rows: np.ndarray, kept: list[np.ndarray]) -> str:
            if not (own := rows < given).any():
                return ""
            kept = [probs[own] for probs in kept]
            return queries.change_since(kept, dataset.x, rows[own], dataset.classes)

        own = journal.answers(rows[index], ask, change)
        plan = plan.with_classes(own[0].shape[1])
        answers = queries.align(own, plan.dataset.classes).placed(index, count)
    return plan.with_classes(0)._replace(answers=answers)


def with_runs(plan: Plan, *, robust: bool = True) -> Plan:
    """Fits the encoders, and lists a run for each setting, split and seed.

    The weights in a checkpoint of version 1 need the scaling of their day, which was not `robust`.
    """
    dataset, runs = plan.exact_dataset if robust else plan.dataset, list[Run]()
    validations = [_validation(plan, split) for split in dataset.splits]

    @functools.cache
    def problem(
        number: int, per_feature: bool, sequential: bool, bins: int, built_in: bool, invents: bool
    ) -> Problem:
        split = dataset.splits[number]
        more = (
            dataset.invented.of_split[number] if dataset.invented and invents else split.train[:0]
        )
        encoder = dataset.encoder.with_floats() if built_in else dataset.encoder
        return Problem(
            labels=np.pad(dataset.labels_of(split), (0, len(more)), constant_values=UNLABELLED),
            encoder=encoder.fit(
                dataset.all_rows, split.train, per_feature=per_feature, robust=robust, bins=bins
            ),
            sequential=sequential,
            augmented=plan.augment is not None,
            teacher_names=plan.teacher_names,
            index=np.append(split.train, more),
            _dataset=dataset,
            _answers=plan.answers,
        )

    for place, setting in enumerate(plan.settings):
        model = setting.model
        per_feature = model.has_feature_axis(dataset.rows.values.shape[1:])
        bins = model.bins if isinstance(model, Tabular) else 0
        invents = dataset.invented is not None and setting.method.learns_from_answers_alone
        for (name, seed), number in dataset.split_numbers.items():
            run = Run(
                number=len(runs),
                setting=place,
                split=name,
                seed=seed,
                stages=setting.method.stages(),
                model=model,
                training=setting.training,
                problem=problem(
                    number, per_feature, model.reads_lengths, bins, _is_built_in(model), invents
                ),
                validation=validations[number],
                rungs=plan.options.rungs,
            )
            runs.append(run)
    return plan._replace(dataset=dataset, runs=runs)


def _validation(plan: Plan, split: Split) -> Validation | None:
    held = plan.dataset.validation_of(split)
    if held is None or plan.answers is None or not plan.options.metric.asks_teachers:
        return held
    return Asked(held.rows, held.labels, plan.answers.take(held.rows))


def reporting(
    plan: Plan, callback: Callable[[dict[str, object]], object] | None
) -> Callable[[Run, dict[str, float]], object] | None:
    """Passes each check's scores to the user's `callback`, with what the table says of the run."""
    if callback is None:
        return None
    if not callable(callback):
        raise InputError(f"callback must be a function of one dict, not {callback!r}.")
    return lambda run, scores: callback(plan.label(run) | {"run": run.number} | scores)


def _is_built_in(model: Model) -> bool:
    return isinstance(model, tuple(MODELS.values()))


def _suited(model: Model, encoder: Encoder) -> Model:
    return model.reading(encoder) if isinstance(model, Tabular) else model


def _check_model(setting: Setting, dataset: Dataset, teachers: int) -> None:
    encoder = dataset.encoder.with_floats() if _is_built_in(setting.model) else dataset.encoder
    check_reads(
        setting.model,
        encoder.model_shape(steps=dataset.rows.values.shape[1]),
        dtype=encoder.dtype,
        ragged=encoder.ragged,
        classes=len(dataset.classes.names),
        trusted=teachers if isinstance(setting.method, TC) else 0,
    )
    if (fill := dataset.encoder.fill) and not setting.model.reads_lengths:
        raise InputError(
            f"fill={fill!r} closes gaps along time, so it needs a model of sequences: 'lstm', or "
            "a module with a `lengths` argument. A DataFrame's missing values need no fill=."
        )
