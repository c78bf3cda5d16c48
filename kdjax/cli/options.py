"""The arguments and flags that several commands share, and how their text is read."""

import functools
import pkgutil
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from kdjax.errors import InputError
from kdjax.storage import local_path

_MOST_COUNT = 2**31 - 1


def parse_path(text: str | Path) -> Path:
    """Refuses a URL while it is still as it was typed."""
    try:
        return local_path(text)
    except InputError as error:
        raise BadParameter(str(error)) from None


Data = Annotated[
    Path,
    Argument(
        metavar="DATA",
        parser=parse_path,
        help="A CSV, TSV or Parquet table; a UCR .tsv, .txt or .ts file; a .npy, .npz or IDX "
        "array; a folder of images; or tfds:NAME.",
    ),
]
Student = Annotated[
    Path, Argument(metavar="DIR", parser=parse_path, help="A saved student, or what `sweep` wrote.")
]
Sweep = Annotated[Path, Argument(metavar="DIR", parser=parse_path, help="What `sweep` wrote.")]
Out = Annotated[
    Path, Option(metavar="DIR", parser=parse_path, help="The folder to save the student in.")
]
Teachers = Annotated[
    list[str] | None,
    Option(
        "--teacher",
        metavar="SOURCE",
        help="Saved probabilities (CSV, Parquet or .npy), an .onnx file, a student's folder or "
        "module:function. Add any of :classes=cat,dog :outputs=logits :positive=dog "
        ":output_name=NAME :missing=skip :batch_size=64 :cache=DIR :concurrency=8 :retries=3 "
        ":test=FILE, with no blanks between. Repeat it for each teacher.",
    ),
]
Queries = Annotated[
    int | None,
    Option(
        min=1,
        metavar="N",
        help="The most rows that each teacher is sent. Rows are chosen or invented to suit.",
    ),
]
DryRun = Annotated[
    bool,
    Option("--dry-run", help="Only counts the rows that each teacher would be sent."),
]
Invent = Annotated[
    str | None,
    Option(metavar="MODULE:FUNCTION", help="Your own maker of new rows, for --queries."),
]
Augment = Annotated[
    list[str] | None,
    Option(
        metavar="NAME[=X]",
        help="Changes each batch: auto, or a transform such as shift=2, flip or mixup. Repeatable.",
    ),
]
ClassMap = Annotated[
    list[str] | None,
    Option(metavar="OLD=NEW", help="Renames a class in the labels and the teachers. Repeatable."),
]
Labels = Annotated[
    Path | None,
    Option(
        metavar="FILE", parser=parse_path, help="The labels of an array: .npy, IDX or one a line."
    ),
]
ValidationLabels = Annotated[
    Path | None, Option(metavar="FILE", parser=parse_path, help="As --labels, for --validation.")
]
IdColumn = Annotated[
    str | None,
    Option(metavar="NAME", help="The column that names each row, here and in teachers' files."),
]
GroupColumn = Annotated[
    str | None,
    Option(metavar="NAME", help="Rows with one value in this column are held out together."),
]
WeightColumn = Annotated[
    str | None, Option(metavar="NAME", help="The column by which each row's loss is multiplied.")
]
ColumnNames = Annotated[
    str | None,
    Option("--columns", metavar="A,B,C", help="Names the columns of a table that has no header."),
]
IgnoredColumns = Annotated[
    list[str] | None,
    Option("--ignore-column", metavar="NAME", help="A column that is no feature. Repeatable."),
]
CategoryColumns = Annotated[
    list[str] | None,
    Option(
        "--category-column",
        metavar="NAME",
        help="A column of categories that look like numbers, dates or ids. Repeatable.",
    ),
]
NoScale = Annotated[bool, Option("--no-scale", help="Hands the model its rows unchanged.")]
Fill = Annotated[
    Literal["interpolate"] | None, Option(help="Closes gaps in series with straight lines.")
]
ImageSize = Annotated[
    int | None, Option(min=1, metavar="N", help="Resizes a folder's images to N by N pixels.")
]
LabelColumn = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The column of labels. An empty cell is a row with no label.",
        show_default="label",
    ),
]
Validation = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        parser=parse_path,
        help="Labelled rows, laid out as DATA, to choose epoch and setting by.",
    ),
]
Test = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        parser=parse_path,
        help="Labelled rows, laid out as DATA, to score each run on. They choose nothing.",
    ),
]
TestLabels = Annotated[
    Path | None, Option(metavar="FILE", parser=parse_path, help="As --labels, for --test.")
]
TestTeachers = Annotated[
    bool,
    Option(
        "--test-teachers",
        help="Scores the teachers on --test too, within --queries. Saved answers about those rows "
        "are found by --id-column, or in the teacher's :test=FILE.",
    ),
]
Scores = Annotated[
    list[str] | None,
    Option(metavar="A,B", help="More metrics to report. They choose nothing."),
]
Latex = Annotated[bool, Option("--latex", help="Prints a LaTeX table in place of CSV.")]
Weights = Annotated[
    Literal["float32", "int8"],
    Option(help="int8 first rounds the student's weights, as a small ONNX file holds them."),
]
Ensemble = Annotated[
    bool, Option("--ensemble", help="Takes all runs of a sweep's best setting as one student.")
]
Model = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The student: auto, mlp, tabular, conv1d, lstm, cnn or resnet.",
        show_default="lstm for series, cnn for images, auto for raw tables, else mlp",
    ),
]
StartFrom = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        parser=parse_path,
        help="A student to train further. New categories and classes get places of their own.",
    ),
]
ClassPrior = Annotated[
    str | None,
    Option(
        metavar="SHARES",
        help="The classes' shares, for method auto: uniform, or as in cat=0.3,dog=0.7.",
    ),
]
Method = Annotated[
    str, Option(metavar="NAME", help="How it learns, such as tc, dkdhtl, uhc or supervised.")
]
Settings = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="NAME=VALUE",
        help="A setting of the method, model or optimiser, such as lam=0.1 or b2=0.99. A method's "
        "may change as it trains: temperature=linear:4:1, or cosine:4:1. Repeatable.",
    ),
]
Metric = Annotated[
    str,
    Option(
        metavar="NAME",
        help="The score to choose by: accuracy, log_loss, auroc, auprc, macro_f1, "
        "balanced_accuracy, agreement or module:function.",
    ),
]
Prune = Annotated[
    int | None, Option(min=2, metavar="N", help="At each rung, one setting in N goes on.")
]
Patience = Annotated[
    int | None, Option(min=1, metavar="N", help="Stops a run after N checks with no better score.")
]
Callback = Annotated[
    str | None, Option(metavar="MODULE:FUNCTION", help="Gets each check's scores as they come.")
]
Epochs = Annotated[
    int | None, Option(min=1, max=_MOST_COUNT, metavar="N", help="Passes over the rows.")
]
Steps = Annotated[int | None, Option(min=1, max=_MOST_COUNT, metavar="N", help="Optimiser steps.")]
BatchSize = Annotated[int | None, Option(min=1, max=_MOST_COUNT, metavar="N", help="Rows a step.")]
LearningRate = Annotated[float | None, Option(metavar="RATE", help="The first step's rate.")]
WeightDecay = Annotated[float | None, Option(metavar="RATE", help="As in AdamW.")]
Warmup = Annotated[
    float | None, Option(metavar="SHARE", help="The share of the steps over which the rate rises.")
]
Schedule = Annotated[
    Literal["cosine", "linear", "constant"] | None,
    Option(help="How the learning rate falls.", show_default="cosine"),
]
Optimizer = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="One of optax's, such as adamw, lion or sgd.",
        show_default="Adam, clipped at norm 5",
    ),
]
Ema = Annotated[
    float | None,
    Option(metavar="DECAY", help="Makes the student the running average of its weights."),
]
Precision = Annotated[
    Literal["float32", "tf32", "bfloat16"] | None,
    Option(help="The precision of matrix products in training.", show_default="JAX's"),
]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="The random seed.")]
Distributed = Annotated[
    bool,
    Option(
        "--distributed", help="Shares the runs among the hosts of Slurm, Open MPI or a TPU pod."
    ),
]
Coordinator = Annotated[
    str | None,
    Option(metavar="HOST:PORT", help="Where process 0 listens for the others."),
]
Processes = Annotated[
    int | None, Option(min=1, metavar="N", help="With no launcher: how many share the sweep.")
]
ProcessId = Annotated[
    int | None, Option(min=0, metavar="N", help="With no launcher: which this is, from 0.")
]


def import_function(name: str, role: str) -> Callable[..., Any]:
    """The user's `module:function`. What it raises becomes a message that names it."""
    # `python -m kdjax` looks in the working folder by itself, and the `kdjax` script does not.
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        function = pkgutil.resolve_name(name)
    except Exception as error:
        raise InputError(
            f"Cannot import the {role} {name}: {error!r}. Write it as module:function, "
            "with no .py, and run kdjax in the module's folder."
        ) from error
    if not callable(function):
        raise InputError(f"The {role} {name} is a {type(function).__name__}, not a function.")

    @functools.wraps(function, updated=())
    def call(*arguments: object) -> object:
        try:
            return function(*arguments)
        except Exception as error:
            raise InputError(f"The {role} {name} raised {error!r}.") from error

    return call


def function_or_name(text: str, role: str) -> Callable[..., Any] | str:
    return import_function(text, role) if ":" in text else text


def parse_list(flag: str, options: Iterable[str]) -> list[str]:
    """
    >>> parse_list("--scores", ["auroc, auprc", "macro_f1"])
    ['auroc', 'auprc', 'macro_f1']
    """
    names = [name.strip() for option in options for name in option.split(",")]
    if not all(names):
        raise InputError(f"{flag} has an empty name. Put one comma between names, and no blank.")
    return names


def parse_columns(option: str | None) -> list[str] | None:
    if option is None:
        return None
    if not all(names := [name.strip() for name in option.split(",")]):
        raise InputError(f"--columns {option} has an empty name. Name every column, in order.")
    return names


def parse_class_map(options: Iterable[str]) -> dict[str, str]:
    """
    >>> parse_class_map(["Walking=walk", "<=50K=low", "small=<=50K"])
    {'Walking': 'walk', '<=50K': 'low', 'small': '<=50K'}
    """
    renames: dict[str, str] = {}
    for option in options:
        text = unicodedata.normalize("NFC", option)
        # The sign in <= or >= is part of a name, if there is another.
        parts = re.fullmatch(r"(.*[^<>])=(.*)", text) or re.fullmatch(r"(.*?)=?([^=]*)", text)
        old, new = map(str.strip, parts.groups() if parts else ("", ""))
        if not old or not new:
            raise InputError(f"Cannot read --class-map {option!r}. Write each as OLD=NEW.")
        if renames.setdefault(old, new) != new:
            raise InputError(f"--class-map renames {old!r} twice.")
    return renames
