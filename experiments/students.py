"""Measures the built-in students on series, and writes three tables in docs/results/students.md.

`defaults` compares ways to train `auto`, on the training files of six UCR sets alone. `accuracy`
trains each student on every label, and scores it on the test rows. `distil` trains them on
ElectricDevices from a larger network's answers, and `speed` times those on an idle machine.
"""

import argparse
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedKFold, train_test_split

import kdjax
from experiments import cells, distilling, pages
from experiments import options as command_line
from experiments.datasets import Rows, load_ucr
from experiments.distilling import PLAIN, SEEDS, Task, Teacher

#: The accuracy of one LITE network, of 9,814 weights, in Ismail-Fawaz et al. (2023).
LITE = {
    "ACSF1": 0.898,
    "ArrowHead": 0.822,
    "GunPoint": 0.997,
    "ItalyPowerDemand": 0.969,
    "OSULeaf": 0.956,
}
ELEC = "ElectricDevices"
MODELS = ("auto", "lstm", "mlp")
TEACHER_CHANNELS = 96
TRAININGS = [(0.01, 0.1), (0.003, 0.1), (0.01, 0.5)]  # each a learning rate and a weight decay


def load(name: str) -> tuple[Rows, Rows]:
    """The archive's split, but for ELEC the Teacher Coordinator paper's: its TEST file, 80/20."""
    train, test = load_ucr(name)
    if name != ELEC:
        return train, test
    x, x_test, y, y_test = train_test_split(*test, test_size=0.2, stratify=test.y, random_state=0)
    return Rows(x, y), Rows(x_test, y_test)


def cross_validated(name: str, rate: float, decay: float, steps: int | None) -> pd.DataFrame:
    """In three folds of the TRAIN file. ELEC is large, so one fold of five will do."""
    x, y = load_ucr(name)[0]
    folds = list(
        StratifiedKFold(5 if name == ELEC else 3, shuffle=True, random_state=0).split(x, y)
    )
    folds = folds[:1] if name == ELEC else folds
    result = kdjax.sweep(
        x,
        y,
        model="auto",
        method="supervised",
        splits={fold: kdjax.Split(train) for fold, (train, _) in enumerate(folds)},
        learning_rate=rate,
        weight_decay=decay,
        steps=steps,
    )
    hits = [
        result.student(fold).predict(x[held]) == y[held] for fold, (_, held) in enumerate(folds)
    ]
    return pd.DataFrame({"accuracy": [np.concatenate(hits).mean()]})


def defaults(options: argparse.Namespace) -> None:
    names, steps = ([ELEC], 50) if options.quick else ([*LITE, ELEC], None)
    runs = pd.concat(
        cells.cell(
            f"folds of {name}",
            (rate, decay, steps, distilling.models_version()),
            partial(cross_validated, name, rate, decay, steps),
        ).assign(data=name, learning_rate=rate, weight_decay=decay)
        for rate, decay in TRAININGS
        for name in names
    )
    runs.to_csv(options.results / "students-defaults.csv", index=False, float_format="%.6g")
    table = 100 * pages.wide(runs, ["learning_rate", "weight_decay"], "data", "accuracy")
    table = table.assign(mean=table.mean(axis=1)).map("{:.1f}".format).reset_index()
    distilling.publish(pages.markdown(table, index=False), options.docs / "students.md", "defaults")


def with_every_label(name: str, model: str, seeds: int, **budget: Any) -> pd.DataFrame:
    train, test = load(name)
    result = kdjax.sweep(*train, model=model, method="supervised", seeds=seeds, **budget)
    students = {seed: result.student(seed) for seed in result.table.query("not diverged").index}
    scores = [
        (type(one.model).__name__, distilling.count_weights(one), one.evaluate(*test)["accuracy"])
        for one in students.values()
    ]
    table = pd.DataFrame(scores, list(students), ["student", "weights", "accuracy"])
    return table.reindex(range(seeds)).reset_index(names="seed")


def accuracy(options: argparse.Namespace) -> None:
    names, models, budget = [*LITE, ELEC], list(MODELS), {"seeds": SEEDS}
    if options.quick:
        names, models, budget = [ELEC], ["auto"], {"seeds": 1, "steps": 50}
    runs = pd.concat(
        cells.cell(
            f"{model} on {name}",
            (budget, distilling.models_version() if model == "auto" else ""),
            partial(with_every_label, name, model, **budget),
        ).assign(data=name, model=model)
        for model in models
        for name in names
    )
    runs.to_csv(options.results / "students.csv", index=False, float_format="%.6g")
    distilling.publish(accuracy_table(runs), options.docs / "students.md", "series")


def accuracy_table(runs: pd.DataFrame) -> str:
    of_lite = runs["data"].isin(LITE)
    means = runs[of_lite].groupby(["model", "seed"], sort=False)["accuracy"]
    means = means.agg(lambda sets: sets.mean(skipna=False)).reset_index()
    mean = "mean of the five"
    rows = pd.concat([runs[of_lite], means.assign(data=mean), runs[~of_lite]])
    by_cell = rows.groupby(["data", "model"], sort=False)["accuracy"]
    text = by_cell.agg(_percent).rename("text")
    table = pages.wide(text.reset_index(), "data", "model").rename(columns="`{}`".format)

    published = pd.Series(LITE | {mean: np.mean(list(LITE.values()))})
    weights = runs[runs["model"] == "auto"].groupby("data")["weights"].max()
    table["LITE, published"] = (100 * published).map("{:.1f}".format)
    table["Weights of `auto`"] = weights.map("{:,.0f}".format)
    return pages.markdown(table.rename_axis("Data"))


def _percent(seeds: pd.Series) -> str:
    lost = f"({seeds.isna().sum()} diverged)" if seeds.isna().any() else ""
    return f"{distilling.spread(100 * seeds.dropna(), 1) if seeds.count() else ''} {lost}".strip()


def elec(steps: int | None) -> Task:
    """The teacher is `auto`'s own network, but wider, and trained on every label."""
    train, test = load(ELEC)
    x, x_test = (pd.DataFrame(part.x).add_prefix("t") for part in (train, test))
    settings: dict[str, Any] = {"method": "supervised", "hidden": TEACHER_CHANNELS, "steps": steps}
    wide = cells.student(
        f"a teacher of {ELEC}",
        (settings, distilling.models_version()),
        lambda: kdjax.fit(x, train.y, model="auto", **settings),
    )
    teacher = Teacher(
        f"teacher: `conv1d` of {TEACHER_CHANNELS} channels",
        wide.predict_proba,
        np.array(wide.classes),
        distilling.exported(wide),
        distilling.count_weights(wide),
    )
    students = {f"`{model}`": f"--model {model} {PLAIN}" for model in MODELS}
    if steps:
        students = {"`auto`": f"{students['`auto`']} --steps {steps}"}
        x, x_test, test = x[:500], x_test[:100], Rows(test.x[:100], test.y[:100])
    return Task(ELEC, x.to_csv(index=False).encode(), "", teacher, students, x, x_test, test.y)


if __name__ == "__main__":
    parser = command_line.parser(__doc__)
    parts = ["defaults", "accuracy", "distil", "speed"]
    parser.add_argument("part", nargs="?", choices=parts, help="by default, accuracy and distil")
    with command_line.running(parser) as given:
        if given.part == "defaults":
            defaults(given)
        if given.part in (None, "accuracy"):
            accuracy(given)
        if given.part in (None, "distil", "speed"):
            distilling.measure([elec(50 if given.quick else None)], "students-distilled", given)
