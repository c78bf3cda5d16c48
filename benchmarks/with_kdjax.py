"""The product's own path: `kdjax.sweep`, with its shuffling, scaling, clipping and schedule."""

from collections.abc import Callable
from typing import Any

import kdjax
from benchmarks.workloads import LEARNING_RATE, Workload

_BATCHES = 64


def sweep(work: Workload, rows: int) -> Callable[..., kdjax.SweepResult]:
    x, probs = work.data(rows)
    model = {
        "lstm": kdjax.models.LSTM(work.hidden, work.layers, work.directions == 2),
        "mlp": kdjax.models.MLP(work.hidden),
        "cnn": kdjax.models.CNN(),
    }[work.kind]
    fixed: dict[str, Any] = {
        "model": model,
        "method": "uhc",
        "batch_size": work.batch_size,
        "progress": False,
    }
    teachers = [kdjax.Teacher.from_probs(probs)]

    def run(**options: Any) -> kdjax.SweepResult:
        return kdjax.sweep(x, teachers=teachers, **fixed, **options)

    return run


def trainer(work: Workload, runs: int) -> Callable[[int], object]:
    run = sweep(work, _BATCHES * work.batch_size)
    return lambda steps: run(seeds=runs, steps=steps, learning_rate=LEARNING_RATE)
