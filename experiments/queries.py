"""What a budget of queries buys, by inventing rows and by choosing them.

It writes docs/results/queries.md.

The student never has a label, and is `fit`'s with `model="auto"`. Its rows are drawn from the
teacher's training rows. `--develop` scores on a fifth of those instead of the test rows, and is
how the generators and the choice of rows were tuned.
"""

import argparse
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier

import kdjax
from experiments import cells, datasets, distilling, pages, records, students, tables
from experiments import options as command_line
from experiments.datasets import Rows
from kdjax.problem.rows import select
from kdjax.training.optimizer import default_batch_size

POOL = 10_000
#: For some rows of each data set, the budgets to try. The first is the rows themselves.
INVENTING = {
    ("Letter", 200): (200, 2_000, 20_000, 200_000),
    ("Letter", 2_000): (2_000, 20_000, 200_000),
    ("MNIST", 2_000): (2_000, 10_000, 40_000),
    ("ElectricDevices", 500): (500, 5_000, 50_000),
    ("Adult", 2_000): (2_000, 20_000, 200_000),
    ("Adult", 30_000): (30_000, 100_000),
}
CHOOSING = {"Letter": (250, 500, 2000), "Adult": (250, 500, 2000), "MNIST": (500,)}
CHOSEN, RANDOM, RANDOM_IN_POOL = "chosen", "random", "random, with the pool"


class Task(NamedTuple):
    train: Rows
    test: Rows
    teacher: kdjax.Teacher


def _parts(name: str) -> tuple[Any, Any]:
    if name == "Letter":
        x, y = datasets.load_letter()
        cut = tables.LETTER_TRAINING_ROWS
        return (x[:cut], y[:cut]), (x[cut:], y[cut:])
    if name == "Adult":
        return tables.read_adult("adult.data"), tables.read_adult("adult.test")
    return datasets.load_mnist() if name == "MNIST" else students.load(name)


@functools.cache
def task(name: str, develop: bool, steps: int | None) -> Task:
    train, test = (Rows(*part[:2]) for part in _parts(name))
    if develop:
        order = np.random.default_rng(0).permutation(len(train.y))
        parts = np.split(order, [len(order) * 4 // 5])
        train, test = (Rows(select(train.x, rows), train.y[rows]) for rows in parts)  # type: ignore[arg-type]
    if name == "Letter":
        trees = RandomForestClassifier(random_state=0)
    elif name == "Adult":
        text = list(pd.DataFrame(train.x).select_dtypes(exclude="number"))
        trees = HistGradientBoostingClassifier(categorical_features=text, random_state=0)
    else:
        length: dict[str, Any] = {"steps": steps or (3000 if name == "MNIST" else None)}
        network = cells.student(
            f"a teacher of {name}",
            (develop, length, distilling.models_version()),
            lambda: kdjax.fit(*train, model="auto", method="supervised", **length),
        )
        return Task(train, test, kdjax.Teacher.from_student(network, batch_size=8192))
    return Task(train, test, kdjax.Teacher.from_sklearn(trees.fit(*train), batch_size=8192))


def run(
    task: Task, rows: int, queries: int, how: str, seed: int, steps: int | None
) -> pd.DataFrame:
    own = np.random.default_rng(seed).permutation(len(task.train.y))[:rows]
    x, teacher = select(task.train.x, own[:queries] if how == RANDOM else own), task.teacher
    if how == RANDOM_IN_POOL:
        probs = np.asarray(teacher.predict(x), float)
        probs[queries:] = np.nan
        teacher = kdjax.Teacher.from_probs(probs, teacher.classes, missing="skip")
    budget = queries if how == CHOSEN and queries != len(own) else None
    # With `queries=`, the default batch suits the number of answers. The baseline gets the same.
    batch_size = default_batch_size(queries) if how == RANDOM_IN_POOL else None
    training: dict[str, Any] = {"seeds": [seed], "steps": steps, "batch_size": batch_size}
    # Saved answers about the test rows cost none of the budget.
    answers = kdjax.Teacher.from_probs(task.teacher.predict(task.test.x), task.teacher.classes)
    testing: dict[str, Any] = {"test": task.test, "test_teachers": [answers], "scores": "agreement"}
    result = kdjax.sweep(x, teachers=[teacher], queries=budget, model="auto", **training, **testing)
    student, taught = result.table.iloc[0], result.summary().iloc[-1]
    found = {name: student[f"test_{name}"] for name in ("accuracy", "log_loss", "agreement")}
    return pd.DataFrame([found | {"teacher": taught["test_accuracy_mean"]}])


def _version() -> str:
    sources = sorted((Path(kdjax.__file__).parent / "budget").glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def measure(options: argparse.Namespace) -> pd.DataFrame:
    wanted = [
        *(("inventing", *key, q, CHOSEN) for key, budgets in INVENTING.items() for q in budgets),
        *(
            ("choosing", name, POOL, queries, how)
            for name, budgets in CHOOSING.items()
            for queries in budgets
            for how in (CHOSEN, RANDOM, RANDOM_IN_POOL)
        ),
    ]
    seeds, steps = range(options.seeds), None
    if options.quick:
        wanted = [("inventing", "Letter", 200, q, CHOSEN) for q in (200, 400)]
        wanted += [("choosing", "Letter", 200, 20, how) for how in (CHOSEN, RANDOM, RANDOM_IN_POOL)]
        seeds, steps = range(1), 10
    found = []
    for part, name, rows, queries, how in wanted:
        title = f"{part} {name} rows={rows} queries={queries} {how}."
        for seed in seeds if all(word in title for word in options.only) else ():
            recipe: tuple[object, ...] = (
                options.develop,
                seed,
                steps,
                cells.version(kdjax.methods.Auto()),
            )
            recipe += (distilling.models_version(), _version() if how == CHOSEN else "")
            compute: Callable[[], pd.DataFrame] = functools.partial(
                run, task(name, options.develop, steps), rows, queries, how, seed, steps
            )
            keys = {"part": part, "data": name, "rows": rows, "queries": queries, "how": how}
            found.append(cells.cell(title, recipe, compute).assign(**keys, seed=seed))
    if not found:
        raise kdjax.InputError("No run has all those words.")
    return pd.concat(found)


def inventing_table(runs: pd.DataFrame) -> str:
    lines = []
    for (name, rows), own in runs.groupby(["data", "rows"], sort=False):
        before, after = (own[own["queries"] == q] for q in own["queries"].agg(["min", "max"]))
        gaps = [(part["teacher"] - part["accuracy"]).mean() for part in (before, after)]
        lines.append(
            {
                "Data": name,
                "Rows": f"{rows:,}",
                "Queries": f"{after['queries'].max():,}",
                "Teacher": f"{100 * own['teacher'].mean():.1f}",
                "Student of the rows": distilling.spread(100 * before["accuracy"], 1),
                "With invented rows": distilling.spread(100 * after["accuracy"], 1),
                "Gap to the teacher": "{:.1f} → {:.1f}".format(*100 * np.array(gaps)),
            }
        )
    return pages.markdown(pd.DataFrame(lines), index=False)


def choosing_table(runs: pd.DataFrame) -> str:
    runs = runs.assign(differs=100 * (1 - runs["agreement"]))
    cell = runs.groupby(["data", "queries", "how"], sort=False)["differs"]
    means, text = (
        cell.mean().unstack(sort=False),
        cell.agg(distilling.spread, 1).unstack(sort=False),
    )
    saved = 1 - means[CHOSEN] / means[[RANDOM, RANDOM_IN_POOL]].min(axis="columns")
    table = text.assign(**{"fewer than the better random": saved.map("{:.0%}".format)})
    return pages.markdown(table.reset_index().rename(columns=str.capitalize), index=False)


def plot(runs: pd.DataFrame, path: Path) -> None:
    names = runs["data"].unique()
    figure = Figure(figsize=(3.2 * len(names), 3.2), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        own = runs[(runs["data"] == name) & (runs["how"] != RANDOM_IN_POOL)]
        for (part, rows, how), line in own.groupby(["part", "rows", "how"]):
            shares = (100 * line["agreement"]).groupby(line["queries"])
            label = f"{how} of {rows:,}" if part == "choosing" else f"{rows:,} and invented"
            means = shares.mean()
            axes.errorbar(means.index, means, shares.std(), marker="o", markersize=3, label=label)
        axes.set(title=name, xscale="log", xlabel="queries", ylabel="agreement, %")
        axes.legend(fontsize="small", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = command_line.parser(__doc__)
    parser.add_argument("--only", nargs="+", default=[], help="only runs with all these words")
    parser.add_argument("--seeds", type=int, default=distilling.SEEDS)
    parser.add_argument("--develop", action="store_true", help="print scores, and write nothing")
    with command_line.running(parser) as options:
        runs, keys = measure(options), ["part", "data", "rows", "queries", "how"]
        print(runs.groupby(keys, sort=False).mean(numeric_only=True).round(4).to_string())
        if options.develop:
            return
        runs = records.update(runs, options.results / "queries.csv", keys)
        plot(runs, options.docs / "figures" / "queries.png")
        for part, table in ("inventing", inventing_table), ("choosing", choosing_table):
            if len(own := runs[runs["part"] == part]):
                distilling.publish(table(own), options.docs / "queries.md", part)


if __name__ == "__main__":
    main()
