"""Function matching: a few unlabelled rows, shown to teacher and student under the same changes.

The student's rows are drawn from the teacher's training rows. `--develop` scores on others of
those in place of the test rows, and is how `augment="auto"` was tuned.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import kdjax
from experiments import cells, datasets, distilling, pages, records, students
from experiments import options as command_line
from experiments.datasets import Rows
from kdjax.models import CNN

_DEVELOPMENT_ROWS = 5000


class Task(NamedTuple):
    """`teacher` and `student` are options of `kdjax.fit`. Without augmentation, less may do."""

    load: Callable[[], tuple[Rows, Rows]]
    rows: int
    teacher: dict[str, Any]
    student: dict[str, Any]
    steps: int
    plain_steps: int = 1500


TASKS = {
    "Fashion-MNIST": Task(
        datasets.load_fashion_mnist,
        rows=2000,
        teacher={"model": "cnn", "steps": 5000, "learning_rate": 4e-3},
        student={"model": CNN((16, 32)), "batch_size": 64, "learning_rate": 8e-3},
        steps=16_000,
    ),
    "ElectricDevices": Task(
        functools.partial(students.load, "ElectricDevices"),
        rows=500,
        teacher={"model": "auto"},
        student={"model": "auto", "batch_size": 64},
        steps=6000,
    ),
}


def teacher_of(name: str, task: Task) -> kdjax.Student:
    def train() -> kdjax.Student:
        return kdjax.fit(*task.load()[0][:2], method="supervised", **task.teacher)

    return cells.student(f"a teacher of {name}", (task.teacher, distilling.models_version()), train)


def distil(name: str, task: Task, seed: int, develop: bool, **options: Any) -> pd.DataFrame:
    train, test = task.load()
    order = np.random.default_rng(seed).permutation(len(train.y))
    others = order[task.rows :][:_DEVELOPMENT_ROWS]
    scored = (train.x[others], train.y[others]) if develop else test[:2]
    network = teacher_of(name, task)
    teacher = kdjax.Teacher.from_jax(network)
    training: dict[str, Any] = task.student | {"method": "hinton", "temperature": 4} | options
    student = kdjax.fit(train.x[order[: task.rows]], teachers=[teacher], seed=seed, **training)
    scores = student.evaluate(*scored, teachers=[teacher])
    found = {name: scores[name] for name in ("accuracy", "log_loss", "agreement")}
    return pd.DataFrame([found | {"teacher": network.evaluate(*scored)["accuracy"]}])


def measure(options: argparse.Namespace) -> pd.DataFrame:
    found = []
    for name in options.only:
        task = TASKS[name]
        if options.quick:
            task = task._replace(teacher=task.teacher | {"steps": 10}, steps=10, plain_steps=10)
        for seed in range(1 if options.quick else options.seeds):
            for augment, steps in ("none", task.plain_steps), ("auto", task.steps):
                training = {"augment": None if augment == "none" else augment, "steps": steps}
                compute = functools.partial(distil, name, task, seed, options.develop, **training)
                recipe = (task[1:], seed, options.develop, training)
                table = cells.cell(f"{name}, augment={augment}, seed {seed}", recipe, compute)
                keys = {"data": name, "rows": task.rows, "augment": augment, "seed": seed}
                found.append(table.assign(**keys, steps=steps))
    return pd.concat(found)


def page_table(runs: pd.DataFrame) -> str:
    lines = [
        {
            "Data": name,
            "Rows": f"{own['rows'].max():,}",
            "`augment`": augment,
            "Steps": f"{own['steps'].max():,}",
            "Seeds": len(own),
            "Teacher": f"{100 * own['teacher'].mean():.1f}",
            "Student": distilling.spread(100 * own["accuracy"], 1),
            "Agreement": distilling.spread(100 * own["agreement"], 1),
        }
        for (name, augment), own in runs.groupby(["data", "augment"], sort=False)
    ]
    return pages.markdown(pd.DataFrame(lines), index=False)


def main() -> None:
    parser = command_line.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=distilling.SEEDS)
    parser.add_argument("--develop", action="store_true", help="print scores, and write nothing")
    with command_line.running(parser) as options:
        runs = measure(options)
        if options.develop:
            print(page_table(runs))
            return
        runs = records.update(runs, options.results / "matching.csv", ["data", "augment"])
        distilling.publish(page_table(runs), options.docs / "matching.md", "matching")


if __name__ == "__main__":
    main()
