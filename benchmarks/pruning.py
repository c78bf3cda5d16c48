"""What `prune=3` saves and costs on three real sweeps, beside Optuna's pruner over PyTorch.

Each contender runs in a new process, so its time includes compilation. The results go to
benchmarks/results and to the table in docs/results/pruning.md.
"""

import argparse
import math
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier

import kdjax
from benchmarks import tables
from benchmarks.studies import STUDIES, Data, Pick, Study
from experiments import datasets, pages

_TEACHER_ROWS, _TRAINING_ROWS, _VALIDATION_ROWS = 3000, 4000, 1500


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
    scaling = kdjax.fit(x[train].reshape(shape), y[train], **options).scaling

    def part(x: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = np.asarray(scaling(x.reshape(shape).astype(np.float32)))
        return rows, np.searchsorted(forest.classes_, labels)

    probs = forest.predict_proba(flat[train]).astype(np.float32)
    return Data(part(x[train], y[train]), probs, part(x[held], y[held]), part(*test))


def with_kdjax(study: Study, data: Data, prune: int | None) -> Pick:
    start = time.perf_counter()
    result = kdjax.sweep(
        *data.train,
        teachers=[kdjax.Teacher.from_probs(data.probs)],
        method="hinton",
        model=study.work.kind,
        grid=study.grid,
        validation=data.validation,
        steps=study.steps,
        batch_size=study.work.batch_size,
        prune=prune,
        scale=False,
        progress=False,
    )
    seconds, row = time.perf_counter() - start, result.table.loc[result.best_row]
    accuracy = np.mean(result.best.predict(data.test[0]) == data.test[1])
    return Pick(seconds, int(result.table["steps"].sum()), row["val_accuracy"], float(accuracy))


def measure(contender: str, study: Study, data: Data) -> Pick:
    if contender == "Optuna":
        from benchmarks import with_optuna

        return with_optuna.search(study, data)
    return with_kdjax(study, data, prune=3 if contender == "pruned" else None)


def write_page(table: pd.DataFrame) -> None:
    seconds, accuracy = (
        table.pivot_table(name, "study", "contender", sort=False) for name in ("seconds", "test")
    )
    shown = {
        "whole sweep": seconds["whole"].map("{:.0f} s".format),
        "`prune=3`": seconds["pruned"].map("{:.1f} s".format),
        "times faster": (seconds["whole"] / seconds["pruned"]).map("{:.1f}".format),
        "Optuna": seconds["Optuna"].map("{:.0f} s".format),
    }
    names = {"whole": "whole", "pruned": "pruned", "Optuna": "Optuna's"}
    shown |= {f"{names[n]} pick": (100 * accuracy[n]).map("{:.1f}".format) for n in names}
    text = pages.markdown(pd.DataFrame(shown).rename_axis(None))
    tables.insert("pruning.md", "pruning", f"{text}\n\nMeasured on {table['hardware'][0]}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a trial, which writes nothing")
    quick = parser.parse_args().quick
    rows = []
    for study in [STUDIES[1].shrunk()] if quick else STUDIES:
        data, settings = load(study), math.prod(map(len, study.grid.values()))
        for contender in ("pruned", "whole", "Optuna"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                pick = process.submit(measure, contender, study, data).result()
            rows.append({"study": study.name, "settings": settings, "contender": contender})
            rows[-1] |= pick._asdict()
            print(rows[-1], flush=True)
    if not quick:
        tables.write("pruning", pd.DataFrame(rows))
        write_page(pd.read_csv(tables.FOLDER / "pruning.csv"))


if __name__ == "__main__":
    main()
