"""What each part of method `auto` is worth, and how the cost of its targets grows."""

import argparse
import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd

import kdjax
from benchmarks import tables
from benchmarks.memory import each_alone, peak_megabytes
from experiments import mmnist
from experiments.datasets import load_series
from experiments.hardware import describe
from experiments.sampling import few_labels
from experiments.ska import design, protocol, teachers
from kdjax.methods import Auto, Problem, Targets, Trained
from kdjax.methods.auto import embedding, posterior, reliability

DEVELOPMENT_SEEDS = (100, 101, 102)


class _Caught(Exception):
    pass


class _Catch(Auto):
    """Hands over the problem in place of training on it."""

    def prepare(self, problem: Problem, earlier: Sequence[Trained]) -> Targets:
        raise _Caught(problem)


def _problem(x: Any, y: Any, model: str = "lstm", **options: Any) -> Problem:
    try:
        kdjax.sweep(x, y, model=model, method=_Catch(), **options)
    except _Caught as caught:
        return caught.args[0]
    raise AssertionError("The method was not prepared.")


def _patches() -> dict[str, Any]:
    """For each part, a context in which it is missing."""
    learners, of_rows, evidence = posterior._learners, embedding.of_rows, reliability.evidence
    replace = mock.patch.object
    return {
        "nothing": contextlib.nullcontext(),
        "the teachers' evidence": replace(reliability, "evidence", lambda *a: 0 * evidence(*a)),
        "the neighbours": replace(posterior, "_learners", lambda *a: _silent(learners(*a), 0)),
        "the linear model": replace(posterior, "_learners", lambda *a: _silent(learners(*a), 1)),
        "the teachers' view": replace(embedding, "of_teachers", lambda *a: []),
        "the convolutions": replace(embedding, "of_rows", lambda *a, **k: of_rows(*a, **k)[:1]),
        "stand-ins": replace(posterior, "_stand_ins", lambda known, *a: 0 * known),
        "fitted weights": replace(posterior, "_WEIGHT_SPREAD", 1e-3),
        "reliability": replace(
            reliability, "reliabilities", lambda t, _: np.full(len(t.columns), 0.97)
        ),
    }


def _silent(opinions: list[np.ndarray], expert: int) -> list[np.ndarray]:
    return [opinion * (index != expert) for index, opinion in enumerate(opinions)]


def _trials() -> Iterator[tuple[str, Problem, np.ndarray]]:
    """Table 3's problems, three variants of PED's, and m-MNIST; each with its true classes."""
    for cell in (c for c in design.CELLS if c.table == 3 and c.dataset != "HAR"):
        x, y = load_series(cell.dataset)[1]
        trained = teachers.train(cell.dataset, cell.teachers, 2000)
        boxes = [kdjax.Teacher.from_probs(t.predict_proba(x), t.classes) for t in trained]
        shuffled = kdjax.Teacher.from_probs(
            trained[1].predict_proba(x), np.roll(trained[1].classes, 1)
        )
        for seed in DEVELOPMENT_SEEDS:
            cut = protocol.parts(y, cell.ratio, seed)
            trials = {cell.dataset: (cut.labelled, boxes)}
            if cell.dataset == "PED":
                trials["PED, 20% labels"] = (protocol.parts(y, 0.2, seed).labelled, boxes)
                trials["PED, a class unlabelled"] = (
                    cut.labelled[y[cut.labelled] != seed % 10 + 1],
                    boxes,
                )
                trials["PED, a shuffled teacher"] = (cut.labelled, [*boxes, shuffled])
            for name, (labelled, panel) in trials.items():
                problem = _problem(
                    x, y, teachers=panel, splits={name: kdjax.Split(cut.pool, labelled)}
                )
                yield name, problem, y[problem.rows] - 1

    (x, y), cuts = mmnist.target(DEVELOPMENT_SEEDS[:1])
    source, train = mmnist.SourceCNN((3, 7), devices=1), cuts[DEVELOPMENT_SEEDS[0]].train
    boxes = [kdjax.Teacher(source.predict_proba, source.classes)]
    splits = {"5%": kdjax.Split(train, few_labels(train, y, len(train) // 20, seed=0))}
    problem = _problem(x, y, teachers=boxes, splits=splits, model="mlp")
    yield "m-MNIST, 5% labels", problem, y[problem.rows]


def ablation() -> pd.DataFrame:
    """The targets' accuracy on the unlabelled training rows, with one part taken out at a time."""
    rows = []
    for name, problem, truth in _trials():
        for part, patch in _patches().items():
            with patch:
                right = Auto().prepare(problem, ()).arrays.argmax(1) == truth
            rows.append(
                {"without": part, "trial": name, "accuracy": right[~problem.labelled].mean()}
            )
    return pd.DataFrame(rows).groupby(["without", "trial"], sort=False, as_index=False).mean()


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
    problem = _problem(x, np.where(np.arange(rows) < rows // 50, y, np.nan), teachers=boxes)
    start = time.perf_counter()
    Auto().prepare(problem, ())
    return {
        "rows": rows,
        "seconds": time.perf_counter() - start,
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
