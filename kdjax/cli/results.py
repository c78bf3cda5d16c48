"""What the commands print on standard output."""

import sys
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from kdjax.cli.console import listing, print_table, printable, say
from kdjax.data.datafile import DataFile, unit
from kdjax.data.writing import write_csv
from kdjax.methods.auto.report import Report
from kdjax.problem.classes import ClassName
from kdjax.result import SweepResult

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


def print_summary(result: SweepResult) -> None:
    """Prints the best settings, with their scores over seeds."""
    record = result._record
    settings = record.summary(by_split=False)
    scores = [record.score, *(name for name in record.scores if name == "test_accuracy")]
    # Each setting has a loss of its own, so losses rank nothing.
    order = (record.ranking() if record.validated else np.arange(len(settings)))[:_MOST_SETTINGS]

    def line(setting: int) -> list[str]:
        row = settings.iloc[setting]
        values = ["" if value is None else str(value) for value in record.points[setting].values()]
        texts = [_score(row[f"{name}_mean"], row[f"{name}_std"]) for name in scores]
        ended = ", ".join(f"{row[fate]} {fate}" for fate in record.fates if row[fate])
        return [*values, f"{texts[0]} ({ended})" if ended else texts[0], *texts[1:]]

    print_table([*record.points[0], *scores], map(line, order))
    if len(order) < len(settings):
        say(f"These are {len(order)} of {len(settings):,} settings.")
    if record.plan.budget:
        sent = record.plan.queries.sent
        say("Rows sent: " + listing([f"{count:,} to {name}" for name, count in sent.items()]))


def _score(mean: float, spread: float) -> str:
    return f"{mean:.4f}" if np.isnan(spread) else f"{mean:.4f} +/- {spread:.4f}"


def print_scores(scores: Mapping[str, object], *, as_json: bool) -> None:
    """Prints what `Student.evaluate` gives. In JSON, a score that no row defines is null."""
    if as_json:
        print(pd.Series(scores, dtype=object).to_json(indent=1, double_precision=15))
        return
    lines = []
    for name, score in scores.items():
        parts = score.items() if isinstance(score, dict) else [(None, score)]
        lines += [[name if of is None else f"{name}: {of}", f"{value:.4f}"] for of, value in parts]
    print_table(["score", "value"], lines)
