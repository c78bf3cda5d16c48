"""`fit` and `sweep`."""

import functools
import itertools
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from kdjax import runtime
from kdjax.checkpoint.journal import open_journal
from kdjax.errors import InputError
from kdjax.methods import TC, Method, check_suits
from kdjax.models.catalogue import check_reads, default_model
from kdjax.problem.encoder import fit_scaling
from kdjax.progress import Progress
from kdjax.report.record import Label, Plan
from kdjax.result import SweepResult
from kdjax.student import Student
from kdjax.sweeping import grid as grids
from kdjax.sweeping import identity
from kdjax.sweeping.inputs import Augment, Inputs, Splits
from kdjax.training.engine import Engine
from kdjax.training.metrics import check_defined, metric_name
from kdjax.training.optimizer import Optimizer, clipped_adam, default_batch_size
from kdjax.training.runs import Run
from kdjax.training.stage import Data, Problem


def fit(x: Any, y: Any = None, *, seed: int = 0, **options: Any) -> Student:
    """Trains one student. It is a `sweep` of one run, and takes its options but for the axes.

    Without `validation`, nothing is held out and the student is that of the last step.

    Raises:
        InputError: For data, a teacher or a setting that cannot be used.
        DivergedError: If the loss or the weights stop being finite.
    """
    if axes := options.keys() & {"grid", "seeds", "splits"}:
        raise InputError(f"fit trains one run. For {min(axes)}=, use sweep.")
    return sweep(x, y, seeds=[seed], **options).student(0)


def sweep(
    x: Any,
    y: Any = None,
    *,
    teachers: Sequence[Any] = (),
    model: Any = None,
    method: str | Method = "auto",
    grid: Mapping[str, Iterable[Any]] | None = None,
    seeds: Iterable[int] | int = 1,
    splits: Splits | None = None,
    classes: Iterable[Any] | None = None,
    validation: tuple[Any, Any] | None = None,
    metric: str = "accuracy",
    groups: Any = None,
    fill: str | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    optimizer: Optimizer = clipped_adam,
    augment: Augment | None = None,
    initial_variables: Any = None,
    devices: Sequence[Any] | int | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> SweepResult:
    """Trains a student for every setting, split and seed, together.

    Under `jax.distributed`, every host must make the same call. Each trains a share of the runs,
    and each gets the whole result.

    Args:
        x: An array or DataFrame of rows, or a list of sequences of unequal length.
        y: A class name for each row; None or NaN where it has no label.
        teachers: Each a `Teacher`, or a callable that gives probabilities over all classes.
        model: "mlp", "cnn", "lstm", one of `kdjax.models`, a Linen or NNX module, or an NNX
            class or function that takes `outputs` and `rngs`. By default the MLP for rows with
            one axis, the LSTM for two and the CNN for three.
        method: A name, or one of `kdjax.methods`. "auto" may improve between releases.
        grid: Values to try for settings of the method or model, or for `learning_rate`,
            `epochs`, `steps`, `batch_size`, `model` or `method`.
        seeds: The seeds, or how many.
        splits: Names, each with a `Split` or a function from a seed to one.
        classes: The student's classes; by default the teachers' and the labels', sorted.
        validation: `(x, y)`, to choose epochs and settings on. Without it, a sweep of several
            settings holds out a stratified fifth of the labels.
        metric: What chooses: "accuracy", "log_loss", "auroc" or "auprc".
        groups: A name for each row. Rows of one group are held out together.
        fill: "interpolate" closes gaps (NaN) in sequences with straight lines, and the student
            does the same when it predicts. Only for a model of sequences.
        epochs: Passes over the rows that the method trains on.
        steps: Optimiser steps. With `epochs` too, whichever ends first; with neither, 20 epochs
            or 1,500 steps, whichever is more.
        batch_size: By default 32, or 128 from 10,000 training rows up.
        learning_rate: The first step's; it falls to zero along a cosine. By default the model's.
        optimizer: A function from that schedule to an optax optimiser, such as `optax.sgd`; or
            an optimiser, used as it is. By default Adam, with gradients clipped at norm 5.
        augment: `augment(rows, rng)` returns a training batch's rows changed, in the same shape.
            Batches are then made on the host, and the teachers are asked about each.
        initial_variables: Pretrained Flax variables. They replace the random ones of the same
            name and shape, so a head of another size starts afresh.
        devices: This host's devices to spread runs over, or how many; by default all. A lone run
            divides its batches among them if it is big, or if they are given.
        checkpoint_dir: A folder in which the work is saved as it goes. The same call carries on
            from there, on any devices or hosts.
        progress: Whether to draw a bar on standard error; by default, on a terminal.
        **settings: Fixed settings of the method or the model, such as `lam=0.1` or `hidden=8`.

    Raises:
        InputError: For data, a teacher or a setting that cannot be used.
    """
    runtime.use_every_core()
    chose_devices = devices is not None
    seeds, metric, devices = _seeds(seeds), metric_name(metric), _devices(devices)
    inputs = Inputs(
        x,
        y,
        teachers=teachers,
        classes=classes,
        validation=validation,
        splits=splits,
        seeds=seeds,
        fill=fill,
        progress=progress,
    )
    if model is None:
        model = default_model(inputs.row_shape, ragged=inputs.ragged)
    fixed: dict[str, Any] = {"epochs": epochs, "steps": steps, "batch_size": batch_size}
    fixed = {"model": model, "method": method, "learning_rate": learning_rate, **fixed, **settings}
    fewest_labels = min(len(split.labelled) for split in inputs.splits.values())
    points = grids.expand(grid or {}, fixed)
    if isinstance(optimizer, optax.GradientTransformation) and "learning_rate" in (grid or {}):
        raise InputError("A ready optimizer has its own rate. To sweep it, pass optax.adam, say.")
    grids.check_size(len(points) * len(inputs.splits))
    for point in points:
        check_suits(point.method, teachers=len(inputs.teachers), labels=fewest_labels)
        _check_model(point, inputs, fill)
    if len(points) > 1:
        inputs.hold_out(groups)
    if inputs.classes.names:
        for split in inputs.splits.values():
            check_defined(metric, inputs.validation_of(split))

    asks = any(point.method.asks_teachers for point in points)
    transform = None if augment is None else inputs.augmenting(augment, teachers_too=asks)
    describe = functools.partial(
        identity.describe,
        inputs,
        points,
        optimizer=optimizer,
        initial_variables=initial_variables,
        seeds=seeds,
        metric=metric,
        fill=fill,
        augment=augment,
    )
    folder = None if checkpoint_dir is None else Path(checkpoint_dir)
    with open_journal(folder, describe) as journal:
        asked = asks and inputs.teachers
        data = inputs.data(journal.answers(inputs.ask, inputs.change_since) if asked else None)
        runs, labels = _runs(points, inputs, data, augment is not None)
        with Progress(progress if journal.hosts.leads else False) as bar:
            engine = Engine(
                data,
                optimizer,
                metric,
                devices,
                bar,
                journal,
                data_parallel=chose_devices and len(runs) == 1,
                transform=transform,
                initial_variables=initial_variables,
            )
            outcomes = engine.train(runs)
        if all(outcome.diverged for outcome in outcomes):
            journal.discard()  # The remedy is another setting, which the folder would refuse.
    student = functools.partial(
        Student,
        classes=data.classes,
        input_shape=(None, *inputs.row_shape[1:]) if inputs.ragged else inputs.row_shape,
        feature_names=inputs.feature_names,
        fill=fill,
    )
    options = {
        "seeds": seeds,
        "fill": fill,
        "grouped": groups is not None,
        "optimizer": optimizer,
        "augment": augment,
        "pretrained": initial_variables is not None,
        "devices": [device.device_kind for device in devices],
    }
    return SweepResult(Plan(data, points, runs, labels, metric, options), outcomes, student)


def _check_model(point: grids.Setting, inputs: Inputs, fill: str | None) -> None:
    """Refuses a model that does not suit the rows or the method, before any teacher is asked."""
    check_reads(
        point.model,
        inputs.row_shape,
        ragged=inputs.ragged,
        classes=len(inputs.classes.names),
        trusted=len(inputs.teachers) if isinstance(point.method, TC) else 0,
    )
    if fill and not point.model.reads_lengths:
        raise InputError(
            f"fill={fill!r} closes gaps along time, so it needs a model of sequences: 'lstm', or "
            "a module with a `lengths` argument. For other rows, impute first, with scikit-learn "
            "for example."
        )


def _runs(
    points: Sequence[grids.Setting], inputs: Inputs, data: Data, augmented: bool = False
) -> tuple[list[Run], list[Label]]:
    """A run for each setting, split and seed, and how the table names it."""
    splits = {id(split): split for split in inputs.splits.values()}
    validation = functools.cache(lambda key: inputs.validation_of(splits[key]))

    @functools.cache
    def problem(key: int, per_feature: bool, sequential: bool) -> Problem:
        split = splits[key]
        scaling = fit_scaling(data.rows, split.train, per_feature=per_feature)
        return Problem(inputs.labels_of(split), scaling, sequential, data, split.train, augmented)

    runs, labels = [], []
    for number, point in enumerate(points):
        per_feature = point.model.has_feature_axis(inputs.row_shape)
        for (name, seed), split in inputs.splits.items():
            run = Run(
                stages=point.method.stages(),
                model=point.model,
                learning_rate=point.learning_rate,
                batch_size=point.batch_size or default_batch_size(len(split.train)),
                epochs=point.epochs,
                steps=point.steps,
                seed=seed,
                problem=problem(id(split), per_feature, point.model.reads_lengths),
                validation=validation(id(split)),
            )
            runs.append(run)
            labels.append(Label(number, {"method": point.method.name} | point.point, name, seed))
    return runs, labels


def _seeds(seeds: Any) -> list[int]:
    seeds = range(seeds) if isinstance(seeds, numbers.Integral) else seeds
    seeds = list(itertools.islice(seeds, grids.MOST_RUNS + 1))
    grids.check_size(len(seeds))
    whole = all(isinstance(seed, int | np.integer) and 0 <= seed < 2**32 for seed in seeds)
    if not seeds or not whole or len(set(seeds)) < len(seeds):
        raise InputError(f"Seeds must be distinct whole numbers from 0 to 2**32 - 1, not {seeds}.")
    return list(map(int, seeds))


def _devices(devices: Sequence[Any] | int | None) -> Sequence[Any]:
    local = jax.local_devices()
    if not isinstance(devices, int):
        return [d for d in devices or () if d.process_index == jax.process_index()] or local
    if not 1 <= devices <= len(local):
        raise InputError(
            f"devices={devices}, but JAX has {len(local)}. For more CPU devices, set "
            "JAX_NUM_CPU_DEVICES before JAX starts."
        )
    return local[:devices]
