"""LSTM teachers, each trained on the rows of a TRAIN file that belong to its own classes."""

import functools
from collections.abc import Sequence
from typing import Any

import kdjax
from experiments import cells
from experiments.ska.design import Span, load

_TRAINING: dict[str, Any] = {
    "model": kdjax.models.LSTM(hidden=16),
    "batch_size": 32,
    "learning_rate": 0.01,
}


def train(dataset: str, spans: Sequence[Span], steps: int) -> list[kdjax.Student]:
    """A teacher for each span. Two with the same classes get different seeds."""
    return [_teacher(dataset, span, spans[:k].count(span), steps) for k, span in enumerate(spans)]


@functools.cache
def _teacher(dataset: str, span: Span, seed: int, steps: int) -> kdjax.Student:
    def fit() -> kdjax.Student:
        x, y, *_ = load(dataset)[0]
        own = (span[0] <= y) & (y <= span[1])
        return kdjax.fit(x[own], y[own], method="supervised", steps=steps, seed=seed, **_TRAINING)

    name = f"the {dataset} teacher of classes {span[0]}-{span[1]}"
    return cells.student(name, (seed, steps, _TRAINING), fit)


def black_boxes(teachers: Sequence[kdjax.Student]) -> list[kdjax.Teacher]:
    return [kdjax.Teacher(teacher.predict_proba, teacher.classes) for teacher in teachers]
