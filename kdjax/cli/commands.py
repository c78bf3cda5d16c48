"""The commands and their flags. Each imports the library late, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kdjax.cli import options
from kdjax.cli.console import say
from kdjax.cli.folders import RUNS, STUDENT, check_sweep_folder, find_student
from kdjax.cli.settings import parse_grid, parse_settings
from kdjax.errors import DivergedError, InputError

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
    from kdjax import export, runtime
    from kdjax.cli.demo import run_demo

    export.check_destination(out)
    runtime.cache_compilations()
    run_demo(out, seed=seed, steps=steps)


@app.command()
def fit(
    data: options.Data,
    out: options.Out,
    teachers: options.Teachers = None,
    label_column: options.LabelColumn = None,
    validation: options.Validation = None,
    model: options.Model = None,
    method: options.Method = "auto",
    settings: options.Settings = None,
    metric: options.Metric = "accuracy",
    epochs: options.Epochs = None,
    steps: options.Steps = None,
    batch_size: options.BatchSize = None,
    learning_rate: options.LearningRate = None,
    seed: options.Seed = 0,
) -> None:
    """Train one student."""
    from kdjax import export
    from kdjax.cli.problem import read_problem
    from kdjax.cli.results import print_summary

    export.check_destination(out)
    fixed = parse_settings(settings or [])
    result = read_problem(data, teachers or [], validation, label_column).train(
        fixed,
        model=model,
        method=method,
        metric=metric,
        epochs=epochs,
        steps=steps,
        batch_size=batch_size,
        learning_rate=learning_rate,
        seeds=[seed],
    )
    result.student(0).save(out)
    print_summary(result.table, [], metric)
    say(f"Saved the student in {out}")


@app.command()
def sweep(
    data: options.Data,
    out: Annotated[
        Path, Option(metavar="DIR", help=f"The folder for {RUNS} and the best student.")
    ],
    teachers: options.Teachers = None,
    grid: Annotated[
        list[str] | None,
        Option(metavar="NAME=A,B", help="Values to try, such as lam=0.1,0.5. Repeat it by name."),
    ] = None,
    seeds: Annotated[
        int, Option(min=1, max=10**6, metavar="N", help="Runs of each setting, from --seed up.")
    ] = 1,
    label_column: options.LabelColumn = None,
    validation: options.Validation = None,
    model: options.Model = None,
    method: options.Method = "auto",
    settings: options.Settings = None,
    metric: options.Metric = "accuracy",
    epochs: options.Epochs = None,
    steps: options.Steps = None,
    batch_size: options.BatchSize = None,
    learning_rate: options.LearningRate = None,
    seed: options.Seed = 0,
) -> None:
    """Train a grid of settings together, and keep the best student."""
    from kdjax.cli.problem import read_problem
    from kdjax.cli.results import print_summary
    from kdjax.data.writing import write_csv

    check_sweep_folder(out)
    fixed, axes = parse_settings(settings or []), parse_grid(grid or [])
    result = read_problem(data, teachers or [], validation, label_column).train(
        fixed,
        model=model,
        method=method,
        metric=metric,
        epochs=epochs,
        steps=steps,
        batch_size=batch_size,
        learning_rate=learning_rate,
        seeds=range(seed, seed + seeds),
        grid=axes,
    )
    out.mkdir(parents=True, exist_ok=True)
    write_csv(result.table, out / RUNS)
    print_summary(result.table, list(axes), metric)
    say(f"Wrote a row a run to {out / RUNS}")
    try:
        best = result.best
    except (InputError, DivergedError):
        if (out / STUDENT).exists():
            say(f"warning: {out / STUDENT} is still that of an earlier sweep.")
        raise
    best.save(out / STUDENT)
    say(f"Saved the best student, run {result.best_row + 1} of that table, in {out / STUDENT}")


@app.command()
def predict(
    folder: Annotated[Path, Argument(metavar="DIR", help="What `fit` or `sweep` wrote.")],
    data: options.Data,
) -> None:
    """Print each row's class and probabilities, as CSV."""
    from kdjax import load, runtime
    from kdjax.cli.results import print_predictions
    from kdjax.data.files import read_rows_like

    runtime.cache_compilations()
    student = load(find_student(folder))
    shape = [size for size in student.input_shape if size is not None]
    if len(shape) < len(student.input_shape):
        raise InputError(f"The student in {folder} reads rows of unequal length: use kdjax.load.")
    rows = read_rows_like(data, student.feature_names, shape)
    print_predictions(student.predict_proba(rows.x), student.classes)
