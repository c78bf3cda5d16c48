"""What pruning and sampling save and cost on real sweeps, beside Optuna over PyTorch.

Each contender runs in a new process, so its time includes compilation. The results go to
benchmarks/results and to the tables in docs/results/pruning.md.
"""

import argparse
import itertools
import math
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier

from benchmarks import tables
from benchmarks.studies import SEARCHES, STUDIES, Data, Pick, Range, Study
from experiments import datasets, pages
from experiments.distilling import spread
from kdjax import Teacher, fit, sweep

_TEACHER_ROWS, _TRAINING_ROWS, _VALIDATION_ROWS = 3000, 4000, 1500
_FIXED_DROPOUT = 0.25
_DOUBLED = "twice the points"


def load(study: Study) -> Data:
    """The teacher's rows, the student's, the validation rows and the test rows are all distinct."""
    if study.data == "Letter":
        x, y = datasets.load_letter()
        (x, y), test = (x[:15000], y[:15000]), (x[15000:], y[15000:])
    else:
        loaded = datasets.load_mnist() if study.data == "MNIST" else datasets.load_series("ELEC")
        (x, y), test = loaded
    ends = np.cumsum([_TEACHER_ROWS, _TRAINING_ROWS, _VALIDATION_ROWS])
    private, train, held, _ = np.split(np.random.default_rng(0).permutation(len(y)), ends)
    flat = x.reshape(len(x), -1)
    forest = RandomForestClassifier(50, random_state=0, n_jobs=-1).fit(flat[private], y[private])

    # Every contender gets the rows as kdjax would scale them.
    shape = (-1, *study.work.row_shape)
    options: dict[str, Any] = {"method": "supervised", "model": study.work.kind, "steps": 1}
    scaling = fit(x[train].reshape(shape), y[train], **options).scaling

    def part(x: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = np.asarray(scaling(x.reshape(shape).astype(np.float32)))
        return rows, np.searchsorted(forest.classes_, labels)

    probs = forest.predict_proba(flat[train]).astype(np.float32)
    return Data(part(x[train], y[train]), probs, part(x[held], y[held]), part(*test))


def with_kdjax(study: Study, data: Data, **options: Any) -> Pick:
    compiled = []

    def note(event: str, duration_secs: float, **details: object) -> None:
        if event.endswith("backend_compile_duration"):
            compiled.append(str(details["fun_name"]))

    jax.monitoring.register_event_duration_secs_listener(note)
    grid = {n: x.distribution() if isinstance(x, Range) else x for n, x in study.grid.items()}
    start = time.perf_counter()
    result = sweep(
        *data.train,
        teachers=[Teacher.from_probs(data.probs)],
        method="hinton",
        model=study.work.kind,
        grid=grid,
        samples=study.samples,
        seeds=[study.seed],
        validation=data.validation,
        steps=study.steps,
        batch_size=study.work.batch_size,
        scale=False,
        progress=False,
        **options,
    )
    seconds, row = time.perf_counter() - start, result.table.loc[result.best_row]
    counts = sum("advance" in name for name in compiled), len(compiled)
    accuracy = float(np.mean(result.best.predict(data.test[0]) == data.test[1]))
    return Pick(seconds, int(result.table["steps"].sum()), row["val_accuracy"], accuracy, *counts)


def measure(contender: str, study: Study, data: Data) -> Pick:
    if contender == "Optuna":
        from benchmarks import with_optuna

        return with_optuna.search(study, data)
    if contender.startswith("rates"):
        rates = study._replace(grid={"learning_rate": study.grid["learning_rate"]})
        return with_kdjax(rates, data, dropout=0.0 if contender == "rates" else _FIXED_DROPOUT)
    return with_kdjax(study, data, prune=None if contender == "whole" else 3)


def by_contender(table: pd.DataFrame, *names: str) -> list[pd.DataFrame]:
    """The means over seeds."""
    return [table.pivot_table(name, "study", "contender", sort=False) for name in names]


def grids_table(table: pd.DataFrame) -> dict[str, pd.Series]:
    seconds, accuracy = by_contender(table, "seconds", "test")
    shown = {
        "whole sweep": seconds["whole"].map("{:.0f} s".format),
        "`prune=3`": seconds["pruned"].map("{:.1f} s".format),
        "times faster": (seconds["whole"] / seconds["pruned"]).map("{:.1f}".format),
        "Optuna": seconds["Optuna"].map("{:.0f} s".format),
    }
    names = {"whole": "whole", "pruned": "pruned", "Optuna": "Optuna's"}
    return shown | {f"{names[n]} pick": (100 * accuracy[n]).map("{:.1f}".format) for n in names}


def axes_table(table: pd.DataFrame) -> dict[str, pd.Series]:
    seconds, compilations = by_contender(table, "seconds", "compilations")
    shown = {
        "five settings": seconds["whole"].map("{:.1f} s".format),
        "its compilations": compilations["whole"].map("{:.0f}".format),
    }
    for name in ("rates", "rates with dropout"):
        ratios = (seconds["whole"] / seconds[name]).map(" ({:.2f}×)".format)
        shown[name] = seconds[name].map("{:.1f} s".format) + ratios
    return shown


def searches_table(table: pd.DataFrame) -> dict[str, pd.Series]:
    names = {"pruned": "kdjax", _DOUBLED: "kdjax, twice the points", "Optuna": "Optuna"}
    rivals = table[table["contender"] == "Optuna"].groupby("study")["seconds"].mean()
    table = table.assign(rival=table["study"].map(rivals))
    runs = table.groupby(table["study"] + ": " + table["contender"].map(names), sort=False)
    means = runs.mean(numeric_only=True)
    return {
        "time": means["seconds"].map("{:.1f} s".format),
        "times faster": (means["rival"] / means["seconds"]).map("{:.1f}".format),
        "steps": means["steps"].map("{:,.0f}".format),
        "its pick on validation": runs["validation"].agg(lambda own: spread(100 * own, 1)),
        "on test": runs["test"].agg(lambda own: spread(100 * own, 1)),
    }


class Part(NamedTuple):
    """One table of the page."""

    studies: list[Study]
    contenders: tuple[str, ...]
    columns: Callable[[pd.DataFrame], dict[str, pd.Series]]


# Dropout and planning weigh most where the steps are small.
_SMALL = [study._replace(steps=1500) for study in SEARCHES[1:]]
PARTS = {
    "pruning": Part(STUDIES, ("pruned", "whole", "Optuna"), grids_table),
    "axes": Part(_SMALL, ("whole", "rates", "rates with dropout"), axes_table),
    "searches": Part(SEARCHES, ("pruned", _DOUBLED, "Optuna"), searches_table),
}


def run(part: Part, seeds: int) -> pd.DataFrame:
    rows = []
    for study in part.studies:
        data = load(study)
        for seed, contender in itertools.product(range(seeds), part.contenders):
            own = study._replace(seed=seed)
            if contender == _DOUBLED and study.samples:
                own = own._replace(samples=2 * study.samples)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                pick = process.submit(measure, contender, own, data).result()
            settings = own.samples or math.prod(map(len, own.grid.values()))
            row = {"study": study.name, "settings": settings, "contender": contender, "seed": seed}
            rows.append(row | pick._asdict())
            print(rows[-1], flush=True)
    return pd.DataFrame(rows)


def as_text(part: Part, table: pd.DataFrame) -> str:
    return pages.markdown(pd.DataFrame(part.columns(table)).rename_axis(None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", type=int, default=1, help="over which the tables take means")
    parser.add_argument("--quick", action="store_true", help="a trial, which writes nothing")
    options = parser.parse_args()
    for name in options.only:
        part = PARTS[name]
        if options.quick:
            print(as_text(part, run(part._replace(studies=[part.studies[1].shrunk()]), seeds=1)))
            continue
        tables.write(name, run(part, options.seeds))
        table = pd.read_csv(tables.FOLDER / f"{name}.csv")
        text = f"{as_text(part, table)}\n\nMeasured on {table['hardware'][0]}."
        tables.insert("pruning.md", "pruning", text, part=name)


if __name__ == "__main__":
    main()
