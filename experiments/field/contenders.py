"""The regimes of labels, the methods that compete in them, and their test accuracy."""

import functools
import hashlib
import warnings
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import kdjax
from experiments import cells
from experiments.field.tasks import Task
from kdjax.methods import TC, UHC, Auto, DawidSkene, Method, Supervised, Vote

REGIMES = ("no labels", "10", "100", "all", "10 corrections", "100, a fifth wrong")
NONE, _, _, ALL, CORRECTIONS, NOISY = REGIMES
_SOME = tuple(regime for regime in REGIMES if regime not in (NONE, ALL))
LINEAR, TEACHERS = "labels alone, linear", "teachers alone"


class Contender(NamedTuple):
    """A method, and the regimes in which it is trained."""

    method: Method
    regimes: tuple[str, ...]
    reads_teachers: bool = True


#: With every label, a vote, Dawid-Skene and `auto` without teachers all are the labels alone.
CONTENDERS = {
    "auto": Contender(Auto(), REGIMES),
    "vote": Contender(Vote(), (NONE, *_SOME)),
    "mean": Contender(Vote(soft=True), (NONE, *_SOME)),
    "Dawid-Skene": Contender(DawidSkene(), (NONE, *_SOME)),
    "uhc": Contender(UHC(), (NONE,)),
    "tc": Contender(TC(), (*_SOME, ALL)),
    "labels alone": Contender(Supervised(), (*_SOME, ALL), reads_teachers=False),
    "auto, no teachers": Contender(Auto(), _SOME, reads_teachers=False),
}


class Budget(NamedTuple):
    """The same for every method. All else is `fit`'s default."""

    steps: int = 1000
    seeds: tuple[int, ...] = (0, 1, 2)


def teachers_mean(task: Task) -> np.ndarray:
    """For every row, the sum of the answers; zeros where there is none."""
    total = np.zeros((len(task.y), task.y.max() + 1))
    for probs, classes in task.teachers:
        total[:, classes] += np.nan_to_num(probs)
    return total


def labels(task: Task, regime: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The labelled rows of the pool, and the labels that they are given."""
    rng, rows, classes = np.random.default_rng(seed), np.arange(task.pool), task.y.max() + 1
    if regime == CORRECTIONS:
        mean = teachers_mean(task)[rows]
        rows = rows[mean.any(1) & (mean.argmax(1) != task.y[rows])]
    count = {NONE: 0, ALL: task.pool, CORRECTIONS: 10, NOISY: 100}.get(regime)
    rows = rng.permutation(rows)[: int(regime) if count is None else count]
    given = task.y[rows]
    if regime == NOISY:
        wrong = len(rows) // 5
        given[:wrong] = (given[:wrong] + rng.integers(1, classes, wrong)) % classes
    return rows, given


def measure(
    name: str, task: Task, budget: Budget, methods: Collection[str], devices: int | None
) -> pd.DataFrame:
    """A row for each method, regime and seed."""
    arrays = [task.x, task.y, *(array for said in task.teachers for array in said)]
    digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
    recipe = (digest, task.pool, task.student, budget)
    tables = [cells.cell(f"{LINEAR} on {name}", recipe, lambda: _linear(task, budget))]
    for label, contender in CONTENDERS.items():
        if label in methods and not _is_redundant(label, task):
            table = cells.cell(
                f"{label} on {name}",
                (recipe, contender, cells.version(contender.method)),
                functools.partial(_train, task, contender, budget, devices),
            )
            tables.append(table.assign(method=label))
    table = pd.concat(tables).astype({"regime": str})
    unlabelled = table[table["method"] == "uhc"]  # It ignores labels, so it stands in every regime.
    mean = teachers_mean(task)[task.pool :]
    right = mean.any(1) & (mean.argmax(1) == task.y[task.pool :])
    alone = pd.DataFrame({"method": TEACHERS, "regime": NONE, "accuracy": [right.mean()]})
    return pd.concat([table, *(unlabelled.assign(regime=regime) for regime in REGIMES[1:]), alone])


def _is_redundant(label: str, task: Task) -> bool:
    """Whether the method cannot use these teachers, or would repeat another's result."""
    if label == "tc":  # It learns which teachers know a class.
        return len({tuple(classes) for _, classes in task.teachers}) == 1
    return label == "Dawid-Skene" and len(task.teachers) == 1


def _train(task: Task, contender: Contender, budget: Budget, devices: int | None) -> pd.DataFrame:
    # A sweep has one label a row, so each seed's wrong labels go on its own copy of the pool.
    pool = np.arange(task.pool)
    copies = np.tile(pool, 1 + len(budget.seeds))
    y, splits = task.y[copies], {}
    for regime in contender.regimes:
        for number, seed in enumerate(budget.seeds, 1):
            rows, given = labels(task, regime, seed)
            start = number * task.pool if regime == NOISY else 0
            y[start + rows] = given
            splits[regime, seed] = kdjax.Split(start + pool, start + np.sort(rows))

    teachers = [
        kdjax.Teacher.from_probs(probs[copies], classes, missing="skip")
        for probs, classes in task.teachers
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # The tasks are meant to be awkward.
        result = kdjax.sweep(
            task.x[copies],
            y,
            teachers=teachers if contender.reads_teachers else [],
            classes=range(task.y.max() + 1),
            method=contender.method,
            model=task.student,
            steps=budget.steps,
            splits={r: lambda seed, r=r: splits[r, seed] for r in contender.regimes},
            seeds=budget.seeds,
            devices=devices,
        )
    x, y = task.x[task.pool :], task.y[task.pool :]
    scores = [np.mean(result.student(row).predict(x) == y) for row in result.table.index]
    runs = result.table[["split", "seed"]].rename(columns={"split": "regime"})
    return runs.assign(accuracy=scores)


def _linear(task: Task, budget: Budget) -> pd.DataFrame:
    """Logistic regression on the labels: what a user would try before any student."""
    x, y, scores = task.x[task.pool :], task.y[task.pool :], []
    for regime in REGIMES[1:]:
        for seed in budget.seeds[: 1 if regime == ALL else None]:
            rows, given = labels(task, regime, seed)
            predicted = given[0]
            if len(set(given)) > 1:
                model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=300))
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", UserWarning)
                    predicted = model.fit(task.x[rows], given).predict(x)
            scores.append((LINEAR, regime, seed, np.mean(predicted == y)))
    return pd.DataFrame(scores, columns=["method", "regime", "seed", "accuracy"])
