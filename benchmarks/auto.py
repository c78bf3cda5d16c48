"""What each part of method `auto` is worth, and how the cost of its targets grows."""

import argparse
import contextlib
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd

import kdjax
from benchmarks import tables
from benchmarks.memory import each_alone, peak_megabytes
from experiments.field import contenders, tasks
from experiments.hardware import describe
from kdjax.methods import Auto, Problem, Targets, Trained
from kdjax.methods.auto import beliefs, learners
from kdjax.methods.auto.committee import Committee

_SEED = 100  # not one of the field's


class _Caught(Exception):
    pass


class _Catch(Auto):
    """Hands over the problem in place of training on it."""

    def prepare(self, problem: Problem, earlier: Sequence[Trained]) -> Targets:
        raise _Caught(problem)


def _problem(x: np.ndarray, y: np.ndarray, **options: Any) -> Problem:
    try:
        kdjax.sweep(x, y, method=_Catch(), **options)
    except _Caught as caught:
        return caught.args[0]
    raise AssertionError("The method was not prepared.")


def _patches() -> dict[str, contextlib.AbstractContextManager[object]]:
    """For each part, a context in which it is missing."""
    replace = mock.patch.object

    def teachers_only(structure: object, labels: object, _: object, pooled: Any, *more: Any) -> Any:
        return learners.Learners(pooled[..., None], np.ones(1), np.zeros(1))

    return {
        "nothing": contextlib.nullcontext(),
        "judging the teachers": replace(Committee, "judged", lambda self, *_, **__: self),
        "noticing corrections": replace(Committee, "chance_of_corrections", lambda *_: 0.0),
        "the labels' learners": replace(learners, "beside_teachers", teachers_only),
        "allowing for wrong labels": mock.patch.multiple(
            learners, _FIRST_NOISE=1e-4, _PRIOR_NOISE=1e-4, _PRIOR_LABELS=1e9
        ),
        "smoothing": replace(beliefs, "_smoothed", lambda structure, scores, *_: scores),
    }


def _trials() -> Iterator[tuple[str, str, Problem, np.ndarray]]:
    """The field's development tasks in four regimes, each with its true classes."""
    for name, make in tasks.DEVELOPMENT.items():
        task = make()
        x, truth = task.x[: task.pool], task.y[: task.pool]
        teachers = [
            kdjax.Teacher.from_probs(probs[: task.pool], classes, missing="skip")
            for probs, classes in task.teachers
        ]
        for regime in (contenders.NONE, "100", contenders.CORRECTIONS, contenders.NOISY):
            rows, given = contenders.labels(task, regime, _SEED)
            y = np.full(len(x), np.nan)
            y[rows] = given
            yield name, regime, _problem(x, y, teachers=teachers, model=task.student), truth


def ablation() -> pd.DataFrame:
    """The targets' accuracy on the unlabelled rows, with one part taken out at a time."""
    warnings.simplefilter("ignore", UserWarning)
    rows = []
    for task, regime, problem, truth in _trials():
        for part, patch in _patches().items():
            with patch:
                chosen = np.array(problem.classes)[Auto().prepare(problem, ()).arrays.argmax(1)]
            rows.append((part, task, regime, np.mean((chosen == truth)[~problem.labelled])))
    return pd.DataFrame(rows, columns=["without", "task", "regime", "accuracy"])


def _cost(rows: int) -> dict[str, Any]:
    """Series of 96 steps, ten classes, two teachers and 2% labels."""
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=rows)
    x = np.sin(np.arange(96) * (1 + y[:, None]) / 20) + rng.standard_normal((rows, 96))
    scores = np.exp(3 * np.eye(10)[y] + rng.standard_normal((rows, 10)))
    boxes = [
        kdjax.Teacher.from_probs(scores[:, own] / scores[:, own].sum(1, keepdims=True), own)
        for own in (range(6), range(4, 10))
    ]
    labels = np.where(np.arange(rows) < rows // 50, y, np.nan)
    problem = _problem(x, labels, teachers=boxes, model="lstm")
    start = time.process_time()
    Auto().prepare(problem, ())
    return {
        "rows": rows,
        "cpu_seconds": time.process_time() - start,
        "peak_megabytes": peak_megabytes(),
        "hardware": describe(),
    }


def growth() -> pd.DataFrame:
    return pd.DataFrame(each_alone(_cost, (10_000, 100_000)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["ablation", "growth"])
    what = parser.parse_args().what
    table = ablation() if what == "ablation" else growth()
    table.to_csv(tables.FOLDER / f"auto-{what}.csv", index=False, float_format="%.4g")
    print(table.to_string())


if __name__ == "__main__":
    main()
