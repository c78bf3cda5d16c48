"""Times a training step of each contender on one workload. Each rival has a process of its own."""

import functools
from collections.abc import Mapping, Sequence
from importlib import metadata

import jax
import numpy as np
import optax

from benchmarks import timing, with_kdjax
from benchmarks.jobs import Apart, Measure
from benchmarks.workloads import EAGER, GRAPH, LEARNING_RATE, Contender, Workload
from experiments.hardware import describe

_RIVALS = {"PyTorch": "benchmarks.with_torch", "Flax": "benchmarks.with_flax"}
_LEAST_SECONDS = 0.4
_CHECKED_STEPS = 10
_LOSS_TOLERANCE = 2e-3  # TF32 keeps ten bits


def prepare(
    work: Workload, contenders: Sequence[Contender], quick: bool, rounds: int = 3
) -> Measure:
    libraries = {contender.library for contender in contenders}
    rivals = {name: Apart(module) for name, module in _RIVALS.items() if name in libraries}
    with_kdjax.start(quick)
    on_gpu = jax.default_backend() == "gpu"
    rivals["PyTorch"].call("check_platform", jax.default_backend())
    if quick:
        work = work.shrunk()
        contenders = [contender._replace(runs=min(contender.runs, 2)) for contender in contenders]
    if not on_gpu:
        contenders = [EAGER if contender == GRAPH else contender for contender in contenders]
    gap = _loss_gap(work, rivals)
    if not gap < _LOSS_TOLERANCE:
        raise RuntimeError(f"The contenders' losses differ by {gap:.1g}, so they are not alike.")

    def trainer(contender: Contender) -> timing.Trainer:
        if contender.library == "kdjax":
            # On a GPU, it compiles a loop of up to 100 steps, which calls of any multiple share.
            train, unit = with_kdjax.train, 100
        else:
            train, unit = functools.partial(rivals[contender.library].call, "train"), 10
        train = functools.partial(train, work, contender)
        return timing.Trainer(train, contender.runs, unit if on_gpu else 1)

    trainers = {str(contender): trainer(contender) for contender in contenders}
    for train, _, unit in trainers.values():
        train(unit)
    least = _LEAST_SECONDS / 20 if quick else _LEAST_SECONDS
    return lambda: {
        "hardware": describe(),
        "torch": metadata.version("torch"),
        "rivals_apart": True,
        "loss_gap": gap,
        "microseconds": timing.microseconds(trainers, least, 1 if quick else rounds),
    }


def _loss_gap(work: Workload, rivals: Mapping[str, Apart]) -> float:
    """Trains the contenders from the same weights on the same batch, and compares their losses."""
    sweep = with_kdjax.sweep(work, work.batch_size)
    run = functools.partial(sweep, steps=_CHECKED_STEPS, optimizer=lambda rate: optax.adam(rate(0)))
    start = run(learning_rate=0).student(0)
    ours = run(learning_rate=LEARNING_RATE).table["train_loss"][0]
    x, probs = work.data(work.batch_size)
    arrays = jax.device_get((start.variables["params"], start.scaling(x), probs))
    losses = [rival.call("mean_losses", work, *arrays, _CHECKED_STEPS) for rival in rivals.values()]
    return float(np.abs(np.concatenate(losses) / ours - 1).max())
