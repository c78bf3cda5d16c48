"""The product's own path: `kdjax.sweep`, with its shuffling, scaling, clipping and schedule."""

from collections.abc import Callable
from typing import Any

import jax

import kdjax
from benchmarks.workloads import CNN_CHANNELS, LEARNING_RATE, Workload
from kdjax.kernels.native import library

_BATCHES = 16


def check_is_tuned() -> None:
    if jax.default_backend() == "cpu" and not library.chosen():
        raise RuntimeError("This checkout's native kernels are not built: run `pip install -e .`")


def devices() -> int | None:
    """What PyTorch is given too: every core of a CPU, or one GPU."""
    return None if jax.default_backend() == "cpu" else 1


def sweep(
    work: Workload, rows: int, implementation: str = "auto"
) -> Callable[..., kdjax.SweepResult]:
    x, probs = work.data(rows)
    model = {
        "lstm": kdjax.models.LSTM(work.hidden, work.layers, work.directions == 2, implementation),
        "mlp": kdjax.models.MLP(work.hidden),
        "cnn": kdjax.models.CNN(CNN_CHANNELS),
    }[work.kind]
    fixed: dict[str, Any] = {
        "model": model,
        "method": "uhc",
        "batch_size": work.batch_size,
        "devices": devices(),
        "progress": False,
    }
    teachers = [kdjax.Teacher.from_probs(probs)]

    def run(**options: Any) -> kdjax.SweepResult:
        return kdjax.sweep(x, teachers=teachers, **fixed, **options)

    return run


def trainer(work: Workload, runs: int, implementation: str) -> Callable[[int], object]:
    run = sweep(work, _BATCHES * work.batch_size, implementation)
    return lambda steps: run(seeds=runs, steps=steps, learning_rate=LEARNING_RATE)
