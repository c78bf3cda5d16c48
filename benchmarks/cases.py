"""One measurement, in a process of its own so that its memory and compilation are its own."""

import os
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from benchmarks.memory import peak_megabytes
from benchmarks.workloads import LEARNING_RATE, WORKLOADS

AGREEMENT = "agreement"
_CHECKED_STEPS = 10
_LEAST_SECONDS = 0.3
_REPEATS = 3


class Case(NamedTuple):
    workload: str
    contender: str
    runs: int


def serve(case: Case, pipe: Connection) -> None:
    """Compiles, reports that it is ready, waits for its turn alone, and sends what it measured."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    measure = _agreement(case) if case.contender == AGREEMENT else _timing(case)
    pipe.send("ready")
    pipe.recv()
    pipe.send(measure())


def _timing(case: Case) -> Callable[[], dict[str, Any]]:
    make, work = _contender(case.contender), WORKLOADS[case.workload]
    start = time.perf_counter()
    train = make(work, case.runs)
    train(1)
    cold = time.perf_counter() - start

    def seconds(steps: int) -> float:
        start = time.perf_counter()
        train(steps)
        return time.perf_counter() - start

    def measure() -> dict[str, Any]:
        # The difference between a long and a short call leaves out what a call costs once.
        short = 50 if _on_gpu(case) and case.contender == "kdjax" else 10 if _on_gpu(case) else 1
        base = statistics.median(seconds(short) for _ in range(_REPEATS))
        least = max(_LEAST_SECONDS, min(base, 1.0))
        extra = short
        while (took := seconds(short + extra) - base) < least:
            extra *= max(2, min(10, round(1.3 * least / max(took, 1e-3))))
        times = [took, *(seconds(short + extra) - base for _ in range(_REPEATS - 1))]
        per_step = [1e6 * time / extra / case.runs for time in times]
        return {
            "microseconds": statistics.median(per_step),
            "spread": max(per_step) - min(per_step),
            "call_seconds": max(0, base - short * statistics.median(times) / extra),
            "compile_seconds": cold,
            "peak_megabytes": _peak_megabytes(case),
        }

    return measure


def _contender(name: str) -> Callable[..., Callable[[int], object]]:
    if name == "kdjax":
        from benchmarks import with_kdjax

        return with_kdjax.trainer
    if name == "Flax":
        from benchmarks import with_flax

        return with_flax.trainer
    from benchmarks import with_torch

    return lambda work, runs: with_torch.trainer(work, runs, graph=name != "PyTorch eager")


def _on_gpu(case: Case) -> bool:
    if case.contender.startswith("PyTorch"):
        import torch

        return torch.cuda.is_available()
    import jax

    return jax.default_backend() == "gpu"


def _peak_megabytes(case: Case) -> float:
    """Of arrays on a GPU; of the whole process on a CPU."""
    if not _on_gpu(case):
        return peak_megabytes()
    if case.contender.startswith("PyTorch"):
        import torch

        return torch.cuda.max_memory_reserved() / 1e6
    import jax

    return jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 1e6


def _agreement(case: Case) -> Callable[[], dict[str, Any]]:
    """Trains every contender from the same weights on the same batch, and compares the losses."""
    import optax

    from benchmarks import with_flax, with_kdjax, with_torch
    from experiments.hardware import describe

    work = WORKLOADS[case.workload]
    run = with_kdjax.sweep(work, work.batch_size)
    options = {"seeds": case.runs, "optimizer": lambda rate: optax.adam(rate(0))}
    start = run(steps=1, learning_rate=0, **options).student(0)
    ours = run(steps=_CHECKED_STEPS, learning_rate=LEARNING_RATE, **options).table["train_loss"][0]
    x, probs = work.data(work.batch_size)
    given = (work, start.variables["params"], start.scaling(x), probs, _CHECKED_STEPS)
    others = [with_flax.mean_loss(*given), *with_torch.losses(*given).values()]
    gap = max(abs(other / ours - 1) for other in others)
    return lambda: {"loss_gap": gap, "hardware": describe()}
