"""Times a training step of each contender on one workload, in turns, in one process."""

import time
from collections.abc import Callable, Sequence

import jax
import optax
import torch

from benchmarks import with_flax, with_kdjax, with_torch
from benchmarks.jobs import Measure, Result
from benchmarks.workloads import EAGER, GRAPH, LEARNING_RATE, ONE_THREAD, Contender, Workload
from experiments.hardware import describe
from kdjax import runtime

Train = Callable[[int], object]  # takes so many steps of every run, and waits for them

_ROUNDS = 3
_LEAST_SECONDS = 0.4
_CHECKED_STEPS = 10
_LOSS_TOLERANCE = 2e-3  # TF32 keeps ten bits


def prepare(work: Workload, contenders: Sequence[Contender], quick: bool) -> Measure:
    runtime.use_every_core()
    with_torch.check_platform(jax.default_backend())
    with_kdjax.check_is_tuned()
    on_gpu = jax.default_backend() == "gpu"
    if quick:
        work = work.shrunk()
        contenders = [contender._replace(runs=min(contender.runs, 2)) for contender in contenders]
    if not on_gpu:
        contenders = [EAGER if contender == GRAPH else contender for contender in contenders]
    gap = _loss_gap(work, flax=any(contender.name == "Flax" for contender in contenders))
    if not gap < _LOSS_TOLERANCE:
        raise RuntimeError(f"The contenders' losses differ by {gap:.1g}, so they are not alike.")
    # On a GPU, kdjax compiles a loop of up to 100 steps, which calls of any multiple share.
    short = 100 if on_gpu else 1
    trainers = {contender: _trainer(work, contender) for contender in contenders}
    for train in trainers.values():
        train(short)

    def measure() -> Result:
        least = _LEAST_SECONDS / 20 if quick else _LEAST_SECONDS
        extra = {who: _extra_steps(train, short, least) for who, train in trainers.items()}
        rounds: dict[str, list[float]] = {str(contender): [] for contender in trainers}
        for _ in range(_ROUNDS):
            for who, train in trainers.items():
                # The difference leaves out what a call costs once.
                seconds = _seconds(train, short + extra[who]) - _seconds(train, short)
                rounds[str(who)].append(round(1e6 * seconds / extra[who] / who.runs, 3))
        return {
            "hardware": describe(),
            "torch": torch.__version__,
            "loss_gap": gap,
            "microseconds": rounds,
        }

    return measure


def _trainer(work: Workload, contender: Contender) -> Train:
    if contender.name == "Flax":
        return with_flax.trainer(work, contender.runs)
    if contender.name.startswith("kdjax"):
        implementation = "scan" if contender.name == "kdjax scan" else "auto"
        return with_kdjax.trainer(work, contender.runs, implementation)
    return with_torch.trainer(work, graph=contender == GRAPH, one_thread=contender == ONE_THREAD)


def _seconds(train: Train, steps: int) -> float:
    start = time.perf_counter()
    train(steps)
    return time.perf_counter() - start


def _extra_steps(train: Train, short: int, least: float) -> int:
    """How many more steps make a call long enough to stand out from the short one's noise."""
    base = _seconds(train, short)
    least = max(least, min(2 * base, 1.0))
    extra = short
    while (took := _seconds(train, short + extra) - base) < least:
        extra *= max(2, min(10, round(1.2 * least / max(took, 1e-3))))
    return extra


def _loss_gap(work: Workload, *, flax: bool) -> float:
    """Trains the contenders from the same weights on the same batch, and compares their losses."""
    run = with_kdjax.sweep(work, work.batch_size)
    options = {"seeds": 1, "optimizer": lambda rate: optax.adam(rate(0))}
    start = run(steps=1, learning_rate=0, **options).student(0)
    ours = run(steps=_CHECKED_STEPS, learning_rate=LEARNING_RATE, **options).table["train_loss"][0]
    x, probs = work.data(work.batch_size)
    given = (work, start.variables["params"], start.scaling(x), probs, _CHECKED_STEPS)
    others = with_torch.mean_losses(*given)
    if flax:
        others.append(with_flax.mean_loss(*given))
    return float(max(abs(other / ours - 1) for other in others))
