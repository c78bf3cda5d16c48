"""From settings and a data set to runs, with every check that needs no teacher's answer."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kdjax.checkpoint.journal import Journal
from kdjax.errors import InputError
from kdjax.methods import TC, check_suits
from kdjax.models import Model
from kdjax.models.catalogue import MODELS, check_reads
from kdjax.models.tabular import Tabular
from kdjax.problem.classes import ClassName
from kdjax.problem.dataset import Dataset, Labels
from kdjax.problem.encoder import Encoder
from kdjax.problem.rows import RawRows, select, warn_if_channels_first
from kdjax.sweeping.grid import Setting, check_size
from kdjax.teachers.answers import Answers
from kdjax.teachers.queries import Queries
from kdjax.training.feeders import Transform
from kdjax.training.metrics import check_defined
from kdjax.training.options import Options
from kdjax.training.runs import Run
from kdjax.training.stage import Problem, Stage
from kdjax.training.step import Batch

Augment = Callable[[RawRows, np.random.Generator], RawRows]


class Plan(NamedTuple):
    """What a sweep sets out to do. It has `answers` and `runs` once the teachers were asked."""

    dataset: Dataset
    queries: Queries
    settings: Sequence[Setting]
    options: Options
    augment: Augment | None
    grouped: bool
    answers: Answers | None = None
    runs: Sequence[Run] = ()

    @property
    def asks(self) -> bool:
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

    def point(self, run: Run) -> dict[str, object]:
        """The values of the grid that `run` has, as the user wrote them."""
        setting = self.settings[run.setting]
        return {"method": setting.method.name} | setting.point


def make_plan(
    dataset: Dataset,
    queries: Queries,
    settings: Sequence[Setting],
    options: Options,
    augment: Augment | None = None,
    groups: Labels | None = None,
) -> Plan:
    """Refuses whatever does not go together, and holds out rows if a setting must be chosen."""
    check_size(runs := len(settings) * len(dataset.split_numbers))
    options = options._replace(data_parallel=options.data_parallel and runs == 1)
    settings = [s._replace(model=_suited(s.model, dataset.encoder)) for s in settings]
    for sequential in {setting.model.reads_lengths for setting in settings}:
        warn_if_channels_first(dataset.rows, sequential=sequential)
    fewest_labels = min(len(split.labelled) for split in dataset.splits)
    for setting in settings:
        check_suits(setting.method, teachers=len(queries.teachers), labels=fewest_labels)
        _check_model(setting, dataset, teachers=len(queries.teachers))

    unheld = dataset.validation is None and not all(len(s.validation) for s in dataset.splits)
    if holds_out := unheld and len(settings) > 1:
        dataset = dataset.holding_out(groups)
    if groups is not None and not holds_out:
        warnings.warn(
            "groups= is not used: rows are held out only to choose among several settings, and "
            "only where no validation rows are given.",
            stacklevel=3,
        )
    validates = dataset.validation or any(len(split.validation) for split in dataset.splits)
    if options.metric != "accuracy" and not validates and len(settings) == 1:
        warnings.warn(
            f"metric={options.metric!r} is not used without validation rows.", stacklevel=3
        )
    if dataset.classes.names:
        for split in dataset.splits:
            check_defined(options.metric, dataset.validation_of(split))

    plan = Plan(dataset, queries, settings, options, augment, groups is not None)
    if augment is not None and (dataset.encoder.ragged or dataset.encoder.feature_names):
        raise InputError("augment needs x to be an array.")
    if augment is not None and plan.asks:
        queries.check_live("augmented rows")
    return plan


def with_answers(plan: Plan, journal: Journal) -> Plan:
    """Asks the teachers about the training rows, unless the journal has their answers."""
    dataset, queries, answers = plan.dataset, plan.queries, None
    if plan.asks:
        rows = dataset.source_rows[dataset.training_rows]
        question = (dataset.x, rows, dataset.classes)
        own = journal.answers(
            lambda: queries.ask(*question), lambda kept: queries.change_since(kept, *question)
        )
        if not dataset.classes.names:
            dataset = dataset.with_classes(own[0].shape[1])
        answers = queries.align(own, dataset.classes)
        answers = answers.placed(dataset.training_rows, len(dataset.all_rows.values))
    if len(dataset.classes.names) < 2:
        raise InputError(f"A student needs two or more classes, not {dataset.classes.names}.")
    return plan._replace(dataset=dataset, answers=answers)


def with_runs(plan: Plan, *, robust: bool = True) -> Plan:
    """Fits the encoders, and lists a run for each setting, split and seed.

    The weights in a checkpoint of version 1 need the scaling of their day, which was not `robust`.
    """
    dataset, runs = plan.exact_dataset if robust else plan.dataset, list[Run]()
    validations = [dataset.validation_of(split) for split in dataset.splits]

    @functools.cache
    def problem(
        number: int, per_feature: bool, sequential: bool, bins: int, built_in: bool
    ) -> Problem:
        split = dataset.splits[number]
        encoder = dataset.encoder.with_floats() if built_in else dataset.encoder
        return Problem(
            labels=dataset.labels_of(split),
            encoder=encoder.fit(
                dataset.all_rows, split.train, per_feature=per_feature, robust=robust, bins=bins
            ),
            sequential=sequential,
            augmented=plan.augment is not None,
            teacher_names=plan.teacher_names,
            index=split.train,
            _dataset=dataset,
            _answers=plan.answers,
        )

    for place, setting in enumerate(plan.settings):
        model = setting.model
        per_feature = model.has_feature_axis(dataset.rows.values.shape[1:])
        bins = model.bins if isinstance(model, Tabular) else 0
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
                    number, per_feature, model.reads_lengths, bins, _is_built_in(model)
                ),
                validation=validations[number],
            )
            runs.append(run)
    return plan._replace(dataset=dataset, runs=runs)


def augmenting(plan: Plan) -> Transform | None:
    """A transform that augments a batch, and asks the teachers about what comes out."""
    dataset, augment = plan.dataset, plan.augment
    if augment is None:
        return None

    def transform(stage: Stage, batch: Batch, index: np.ndarray, rng: np.random.Generator) -> Batch:
        rows = dataset.source_rows[index]
        x = augment(select(dataset.x, rows), rng)
        values = np.asarray(dataset.encoder.read(x, "An augmented batch").values)
        if values.shape != batch.x.shape:
            raise InputError(f"augment turned the shape {batch.x.shape} into {values.shape}.")
        if plan.answers is None or not stage.asks_teachers:
            return batch._replace(x=values)
        return batch._replace(x=values, teachers=plan.queries.ask_changed(x, rows, dataset.classes))

    return transform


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
