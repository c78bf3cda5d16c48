"""What the commands print on standard output."""

import sys
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from kdjax.cli.console import listing, print_table, printable, say
from kdjax.data.datafile import DataFile, unit
from kdjax.data.writing import write_csv
from kdjax.methods.auto.report import Report
from kdjax.problem.classes import ClassName
from kdjax.training.metrics import as_metric

_MOST_SETTINGS = 10
_MOST_CLASSES = 10


def print_predictions(
    probs: np.ndarray, classes: Sequence[ClassName], ids: pd.Series | None
) -> None:
    """Prints each row's id, if it has one, and its likeliest class, then a column a class."""
    table = pd.DataFrame(probs, columns=list(classes))
    likeliest = pd.DataFrame({"prediction": np.array(classes)[probs.argmax(axis=1)]})
    named = [] if ids is None else [ids.reset_index(drop=True)]
    write_csv(pd.concat([*named, likeliest, table], axis="columns"), sys.stdout.buffer)


def print_findings(report: object, data: DataFile) -> None:
    """Prints what method "auto" found: each teacher's trust and weight, and what to label."""
    if not isinstance(report, Report):
        return
    if not report.trust.empty:
        print()
        print_table(["teacher", "trust by class, lowest first"], _trust(report.trust))
        weights = report.weights.sort_values(ascending=False, kind="stable")
        shares = [f"{name} {weight:.2f}" for name, weight in weights.items()]
        print("\n" + printable(f"Weight in the targets: {listing(shares)}"))
    if len(report.label_next):
        places = data.labels.index
        kind, names = (unit(places), places) if data.ids is None else ("id", pd.Index(data.ids))
        rows = listing(list(names[report.label_next]))
        print("\n" + printable(f"Worth labelling next in {data.path}, by {kind}: {rows}"))


def _trust(trust: pd.DataFrame) -> Iterator[list[str]]:
    for teacher, by_class in trust.iterrows():
        known = by_class[by_class > 0].sort_values(kind="stable")
        cells = [f"{name} {value:.2f}" for name, value in known.items()]
        yield [str(teacher), listing(cells, _MOST_CLASSES)]


def print_summary(table: pd.DataFrame, axes: Sequence[str], metric: str) -> None:
    """Prints the best settings of a table of runs, with their scores over seeds."""
    score = as_metric(metric).column
    if table[score].isna().all():
        score = "train_loss"
    names = list(dict.fromkeys(["method", *axes]))
    settings = table.groupby(names, sort=False).agg(
        mean=(score, "mean"), spread=(score, "std"), diverged=("diverged", "sum")
    )
    if score != "train_loss":  # Each setting has a loss of its own, so losses rank nothing.
        settings = settings.sort_values("mean", ascending=as_metric(metric).sign < 0, kind="stable")
    shown = settings.head(_MOST_SETTINGS)
    values = shown.index.to_frame().astype(str).itertuples(index=False)
    scores = (_score(*row) for row in shown.itertuples(index=False))
    print_table([*names, score], ([*row, text] for row, text in zip(values, scores, strict=True)))
    if len(shown) < len(settings):
        say(f"These are {len(shown)} of {len(settings):,} settings.")


def _score(mean: float, spread: float, diverged: int) -> str:
    text = f"{mean:.4f}" if np.isnan(spread) else f"{mean:.4f} +/- {spread:.4f}"
    return f"{text} ({diverged} diverged)" if diverged else text
