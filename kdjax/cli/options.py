"""The arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Data = Annotated[
    Path, Argument(metavar="DATA", help="A CSV or TSV file with a header, or a UCR .tsv file.")
]
Out = Annotated[Path, Option(metavar="DIR", help="The folder to save the student in.")]
Teachers = Annotated[
    list[Path] | None,
    Option(
        "--teacher",
        metavar="FILE",
        help="A teacher's probabilities: a header of class names, then a row for each row of "
        "DATA. Repeat it for each teacher.",
    ),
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
    Option(metavar="FILE", help="Labelled rows, laid out as DATA, to choose epoch and setting by."),
]
Model = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The student: mlp, cnn or lstm.",
        show_default="lstm for a UCR file, else mlp",
    ),
]
Method = Annotated[
    str, Option(metavar="NAME", help="How it learns, such as tc, dkdhtl, uhc or supervised.")
]
Settings = Annotated[
    list[str] | None,
    Option(
        "--set", metavar="NAME=VALUE", help="A setting of the method or model, such as lam=0.1."
    ),
]
Metric = Annotated[
    str, Option(metavar="NAME", help="What chooses: accuracy, log_loss, auroc or auprc.")
]
Epochs = Annotated[int | None, Option(min=1, metavar="N", help="Passes over the rows.")]
Steps = Annotated[int | None, Option(min=1, metavar="N", help="Optimiser steps.")]
BatchSize = Annotated[int | None, Option(min=1, metavar="N", help="Rows a step.")]
LearningRate = Annotated[float | None, Option(metavar="RATE", help="The first step's rate.")]
Seed = Annotated[int, Option(min=0, metavar="N", help="The random seed.")]
