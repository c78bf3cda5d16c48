"""The commands and their flags. Each imports the library late, so that `--help` is quick."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Option

from kdjax.cli import options
from kdjax.cli.console import say
from kdjax.cli.options import parse_grids, parse_path, parse_settings
from kdjax.storage import PAGE, RUNS, STUDENT

if TYPE_CHECKING:
    from kdjax.data.datafile import DataFile
    from kdjax.result import SweepResult

app = typer.Typer(
    help="Train a student model from black-box teachers.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def _help_by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        print(context.get_help())


@app.command()
def demo(
    out: options.Out = Path("demo-student"), seed: options.Seed = 0, steps: options.Steps = None
) -> None:
    """Merge two teachers of handwritten digits into one student."""
    from kdjax import runtime
    from kdjax.cli.demo import run_demo
    from kdjax.export import check_destination

    check_destination(out)
    runtime.cache_compilations()
    run_demo(out, seed=seed, steps=steps)


def _train(
    data: Path,
    test: Path | None = None,
    test_labels: Path | None = None,
    *,
    teachers: options.Teachers = None,
    queries: options.Queries = None,
    invent: options.Invent = None,
    augment: options.Augment = None,
    class_map: options.ClassMap = None,
    labels: options.Labels = None,
    label_column: options.LabelColumn = None,
    id_column: options.IdColumn = None,
    group_column: options.GroupColumn = None,
    weight_column: options.WeightColumn = None,
    columns: options.ColumnNames = None,
    ignored_columns: options.IgnoredColumns = None,
    category_columns: options.CategoryColumns = None,
    no_scale: options.NoScale = False,
    fill: options.Fill = None,
    image_size: options.ImageSize = None,
    validation: options.Validation = None,
    validation_labels: options.ValidationLabels = None,
    model: options.Model = None,
    method: options.Method = "auto",
    settings: options.Settings = None,
    metric: options.Metric = "accuracy",
    patience: options.Patience = None,
    callback: options.Callback = None,
    epochs: options.Epochs = None,
    steps: options.Steps = None,
    batch_size: options.BatchSize = None,
    learning_rate: options.LearningRate = None,
    weight_decay: options.WeightDecay = None,
    warmup: options.Warmup = None,
    precision: options.Precision = None,
    **arguments: object,
) -> tuple["SweepResult", "DataFile"]:
    """Reads the files and trains. Its keywords are the flags of both `fit` and `sweep`."""
    from kdjax.cli.inputs import read_files, read_transforms

    fixed = parse_settings(settings or [])
    files = read_files(
        data,
        teachers=teachers,
        class_map=class_map,
        labels=labels,
        validation=validation,
        validation_labels=validation_labels,
        label_column=label_column,
        id_column=id_column,
        group_column=group_column,
        weight_column=weight_column,
        columns=columns,
        ignored_columns=ignored_columns,
        category_columns=category_columns,
        scale=not no_scale,
        fill=fill,
        image_size=image_size,
        test=test,
        test_labels=test_labels,
        by_agreement=metric.lower() == "agreement",
    )
    result = files.train(
        fixed,
        model=model,
        method=method,
        metric=metric,
        queries=queries,
        invent=invent,
        augment=read_transforms(augment or []),
        patience=patience,
        callback=callback,
        epochs=epochs,
        steps=steps,
        batch_size=batch_size,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        warmup=warmup,
        precision=precision,
        **arguments,
    )
    return result, files.data


def _with_training_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the flags of `_train` as the command's, before its keyword-only ones."""
    own = inspect.signature(command).parameters.values()
    shared = inspect.signature(_train).parameters.values()
    flags = [one for one in own if one.kind is one.POSITIONAL_OR_KEYWORD]
    flags += [one for one in (*shared, *own) if one.kind is one.KEYWORD_ONLY]
    command.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    return command


@app.command()
@_with_training_flags
def fit(data: options.Data, out: options.Out, *, seed: options.Seed = 0, **flags: Any) -> None:
    """Train one student."""
    from kdjax.checkpoint.store import locked
    from kdjax.cli.results import print_findings, print_summary
    from kdjax.export import check_destination

    check_destination(out)
    result, rows = _train(data, seeds=[seed], checkpoint_dir=out, **flags)
    with locked(out):
        result.student(0).save(out)
    print_summary(result)
    print_findings(result.report(0), rows)
    say(f"Saved the student in {out}")


@app.command()
@_with_training_flags
def sweep(
    data: options.Data,
    out: Annotated[
        Path,
        Option(
            metavar="DIR",
            parser=parse_path,
            help="The folder for the runs, a report and the best student.",
        ),
    ],
    grid: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=A,B",
            help="Values to try, such as lam=0.1,0.5. Repeat it by name. `--grid or` starts "
            "another grid.",
        ),
    ] = None,
    seeds: Annotated[
        int, Option(min=1, max=10**6, metavar="N", help="Runs of each setting, from --seed up.")
    ] = 1,
    prune: options.Prune = None,
    test: options.Test = None,
    test_labels: options.TestLabels = None,
    *,
    seed: options.Seed = 0,
    distributed: options.Distributed = False,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
    **flags: Any,
) -> None:
    """Train a grid of settings together, and keep the best student."""
    from kdjax.checkpoint.store import locked
    from kdjax.cli.launch import join_hosts
    from kdjax.cli.results import print_findings, print_summary
    from kdjax.report import check_folder

    flags |= {"grid": parse_grids(grid or []), "seeds": range(seed, seed + seeds), "prune": prune}
    writes = join_hosts(distributed, coordinator, processes, process_id) == 0
    if writes:
        check_folder(out)
    result, rows = _train(data, test, test_labels, checkpoint_dir=out, **flags)
    if not writes:
        return
    print_summary(result)
    with locked(out):
        result.save(out)
    print_findings(result.report(), rows)
    say(f"Wrote a row a run to {out / RUNS}, and a report to {out / PAGE}")
    say(f"Saved the best student, run {result.best_row + 1} of that table, in {out / STUDENT}")


@app.command()
def summary(folder: options.Student) -> None:
    """Print each setting's mean and deviation in a saved sweep, as CSV."""
    from kdjax import load_sweep
    from kdjax.data.writing import write_csv

    write_csv(load_sweep(folder).summary(), sys.stdout.buffer)


@app.command()
def predict(
    folder: options.Student,
    data: options.Data,
    id_column: Annotated[
        str | None, Option(metavar="NAME", help="A column of DATA to print before each row.")
    ] = None,
    columns: options.ColumnNames = None,
    ensemble: options.Ensemble = False,
) -> None:
    """Print each row's class and probabilities, as CSV."""
    from kdjax import runtime
    from kdjax.cli.inputs import open_student, read_rows_for
    from kdjax.cli.results import print_predictions

    runtime.cache_compilations()
    student = open_student(folder, ensemble=ensemble)
    rows = read_rows_for(student, data, id_column=id_column, columns=columns)
    print_predictions(student.predict_proba(rows.x), student.classes, rows.ids)


@app.command()
def evaluate(
    folder: options.Student,
    data: options.Data,
    teachers: options.Teachers = None,
    class_map: options.ClassMap = None,
    labels: options.Labels = None,
    label_column: options.LabelColumn = None,
    id_column: options.IdColumn = None,
    columns: options.ColumnNames = None,
    ensemble: options.Ensemble = False,
    as_json: Annotated[bool, Option("--json", help="Prints JSON in place of a table.")] = False,
) -> None:
    """Score a student against labels and teachers."""
    from kdjax import runtime
    from kdjax.cli import inputs
    from kdjax.cli.results import print_scores
    from kdjax.cli.teachers import read_teacher

    runtime.cache_compilations()
    student = inputs.open_student(folder, ensemble=ensemble)
    rows = inputs.read_rows_for(
        student,
        data,
        id_column=id_column,
        columns=columns,
        labels=labels,
        label_column=label_column,
    )
    sources = [read_teacher(option, rows, id_column) for option in teachers or []]
    print_scores(inputs.evaluate(student, rows, sources, class_map or []), as_json=as_json)


@app.command()
def export(
    folder: options.Student,
    format: Annotated[Literal["safetensors", "stablehlo", "onnx"], Option(help="The file's form.")],
    out: Annotated[Path, Option(metavar="PATH", parser=parse_path, help="The file to write.")],
    ensemble: options.Ensemble = False,
) -> None:
    """Write a student as one file that runs without kdjax."""
    from kdjax.cli.inputs import open_student

    open_student(folder, ensemble=ensemble).export(out, format)
    say(f"Wrote {out}, and checked it against the student")
