"""The arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

Data = Annotated[
    Path,
    Argument(
        metavar="DATA",
        help="A CSV, TSV or Parquet table; a UCR .tsv, .txt or .ts file; a .npy, .npz or IDX "
        "array; a folder of images; or tfds:NAME.",
    ),
]
Student = Annotated[Path, Argument(metavar="DIR", help="What `fit` or `sweep` wrote.")]
Out = Annotated[Path, Option(metavar="DIR", help="The folder to save the student in.")]
Teachers = Annotated[
    list[str] | None,
    Option(
        "--teacher",
        metavar="SOURCE",
        help="Saved probabilities (CSV, Parquet or .npy), an .onnx file, a student's folder or "
        "module:function. Add any of :classes=cat,dog :outputs=logits :positive=dog "
        ":batch_size=64 :cache=DIR, with no blanks between. Repeat it for each teacher.",
    ),
]
ClassMap = Annotated[
    list[str] | None,
    Option(metavar="OLD=NEW", help="Renames a class in the labels and the teachers. Repeatable."),
]
Labels = Annotated[
    Path | None, Option(metavar="FILE", help="The labels of an array: .npy, IDX or one a line.")
]
ValidationLabels = Annotated[
    Path | None, Option(metavar="FILE", help="As --labels, for --validation.")
]
IdColumn = Annotated[
    str | None,
    Option(metavar="NAME", help="The column that names each row, here and in teachers' files."),
]
GroupColumn = Annotated[
    str | None,
    Option(metavar="NAME", help="Rows with one value in this column are held out together."),
]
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
    Option(metavar="FILE", help="Labelled rows, laid out as DATA, to choose epoch and setting by."),
]
Model = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The student: mlp, cnn, resnet or lstm.",
        show_default="lstm for series, cnn for images, else mlp",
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
Distributed = Annotated[
    bool,
    Option(
        "--distributed", help="Shares the runs among the hosts of Slurm, Open MPI or a TPU pod."
    ),
]
Coordinator = Annotated[
    str | None,
    Option(metavar="HOST:PORT", help="With no launcher: where process 0 listens for the others."),
]
Processes = Annotated[
    int | None, Option(min=1, metavar="N", help="With --coordinator: how many share the sweep.")
]
ProcessId = Annotated[
    int | None, Option(min=0, metavar="N", help="With --coordinator: which this is, from 0.")
]
