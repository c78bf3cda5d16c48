"""Times the sweeps of experiments/tc_authors.py and mnist_grid.py, and the same runs in PyTorch.

Both sides shuffle, clip, follow the cosine schedule and, on MNIST, validate every epoch. kdjax's
times are of the whole call: cold, with compilation, and again warm.
"""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

import kdjax
from benchmarks import with_kdjax
from benchmarks.jobs import Measure, Result
from benchmarks.with_torch import DEVICE, THREADS, Network, check_platform
from benchmarks.workloads import Workload
from experiments import mmnist, mnist_grid, tc_authors
from experiments.datasets import load_series, load_ska_teachers
from experiments.hardware import describe
from kdjax import runtime

Run = Callable[[], float]  # trains, and returns an accuracy


def _tensor(array: Any) -> torch.Tensor:
    return torch.tensor(np.asarray(array), device=DEVICE)


def _train(
    work: Workload,
    x: torch.Tensor,
    rows: np.ndarray,
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    steps: int,
    after_epoch: Callable[[Network], None] = lambda network: None,
) -> Network:
    network, index = Network(work), _tensor(rows)
    model = kdjax.models.LSTM if work.kind == "lstm" else kdjax.models.MLP
    optimizer = torch.optim.Adam(network.parameters(), model.default_learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    while (left := steps - schedule.last_epoch) > 0:
        for batch in index[torch.randperm(len(index), device=DEVICE)].split(work.batch_size)[:left]:
            optimizer.zero_grad()
            loss(network(x[batch]), batch).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 5)
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            after_epoch(network)
    return network


def _scaled(x: np.ndarray, train: np.ndarray) -> torch.Tensor:
    return _tensor(((x - x[train].mean()) / x[train].std()).astype(np.float32))


def tc_in_torch(seed: int, steps: int | None) -> float:
    series, y = load_series("SYN")[1]
    split, test = tc_authors.parts(y, seed)
    frames = [frame.reindex(columns=range(1, 7)) for frame in load_ska_teachers()]
    probs = _tensor(np.nan_to_num(np.stack(frames, 1)).astype(np.float32))
    knows = _tensor(np.stack([frame.notna().all() for frame in frames], 1)[y - 1]).float()
    x, work = _scaled(series[..., None], split.train), Workload("lstm", (60, 1), 32, 6, hidden=16)

    def trust_loss(logits: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return 2 * binary_cross_entropy_with_logits(logits, knows[rows])

    trust = _train(work._replace(classes=2), x, split.labelled, trust_loss, 500)
    target = (trust(x).detach().sigmoid().softmax(1)[..., None] * probs).sum(1)
    student = _train(
        work, x, split.train, lambda z, rows: cross_entropy(z, target[rows]), steps or 1500
    )
    return float(np.mean(student(x).argmax(1).cpu().numpy()[test] + 1 == y[test]))


def dkdhtl_in_torch(
    task: mnist_grid.Task, epochs: int, lam: float, delta: float, temperature: float
) -> float:
    """The best epoch's validation accuracy."""
    (images, labels), (train, validation, _) = task.data, task.cut
    probs = _tensor(
        pd.DataFrame(task.probs, columns=task.classes).reindex(columns=range(10)).fillna(0)
    ).float()
    x, y, held, scores = _scaled(images, train), _tensor(labels), _tensor(validation), []
    alpha = lam + delta * (1 - probs[torch.arange(len(y)), y])
    soft = (probs.log() / temperature).softmax(1)

    def loss(logits: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        hard = cross_entropy(logits, y[rows], reduction="none")
        distilled = cross_entropy(logits / temperature, soft[rows], reduction="none")
        return torch.lerp(distilled, hard, alpha[rows]).mean()

    def validate(network: Network) -> None:
        scores.append((network(x[held]).argmax(1) == y[held]).float().mean().item())

    work = Workload("mlp", images.shape[1:], mnist_grid.BATCH_SIZE, 10, hidden=128)
    _train(work, x, train, loss, epochs * -(-len(train) // work.batch_size), validate)
    return max(scores)


def _timed(function: Run) -> tuple[float, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def _best_threads(run: Run) -> int:
    """Every core or one, whichever PyTorch does this run faster on."""

    def seconds(threads: int) -> float:
        torch.set_num_threads(threads)
        return _timed(run)[1]

    if DEVICE != "cpu" or THREADS == 1:
        return THREADS
    # The first use of an optimiser is slow, and is not to count against either.
    torch.optim.Adam([torch.zeros(1, requires_grad=True)]).step()
    return min((THREADS, 1), key=seconds)


def _compare(ours: Run, theirs: Sequence[Run], *, runs: int, warm_calls: int) -> Result:
    """Times our whole sweep of `runs` runs, cold and warm, and some of the same runs in PyTorch."""
    _, cold = _timed(ours)
    accuracies, warm = zip(*(_timed(ours) for _ in range(warm_calls)), strict=True)
    torch.set_num_threads(_best_threads(theirs[0]))
    scores, times = zip(*map(_timed, theirs), strict=True)
    return {
        "hardware": describe(),
        "runs": runs,
        "cold_seconds": cold,
        "warm_seconds": np.median(warm),
        "accuracy": float(accuracies[0]),
        "torch_seconds": np.median(times) * runs,
        "torch_threads": torch.get_num_threads(),
        "torch_runs_timed": len(times),
        "torch_accuracy": np.mean(scores),
    }


def _set_up() -> int | None:
    """Starts both libraries, and returns the devices for kdjax."""
    runtime.use_every_core()
    check_platform(jax.default_backend())
    with_kdjax.check_is_tuned()
    torch.manual_seed(0)
    return with_kdjax.devices()


def prepare_tc(quick: bool) -> Measure:
    devices = _set_up()
    load_series("SYN")  # Downloads are not timed.
    load_ska_teachers()
    steps = 10 if quick else None
    # On a GPU, eager PyTorch would spend much of the command's time.
    seeds = tc_authors.SEEDS if DEVICE == "cpu" else tc_authors.SEEDS[:3]
    return lambda: _compare(
        lambda: tc_authors.run(devices, steps)["accuracy"].mean(),
        [functools.partial(tc_in_torch, seed, steps) for seed in seeds[: 1 if quick else None]],
        runs=len(tc_authors.SEEDS),
        warm_calls=1 if quick else 3,
    )


def prepare_dkdhtl(quick: bool) -> Measure:
    devices = _set_up()
    task, epochs = mnist_grid.prepare(devices, quick=quick), 1 if quick else mnist_grid.EPOCHS
    points = [p for p in itertools.product(*mmnist.GRID.values()) if p[0] + p[1] <= 1]
    timed = points if DEVICE == "cpu" and not quick else points[::4]
    return lambda: _compare(
        lambda: mnist_grid.run(task, devices, epochs)["grid_val_accuracy"].mean(),
        [functools.partial(dkdhtl_in_torch, task, epochs, *point) for point in timed],
        runs=len(points) * len(mnist_grid.SEEDS),
        warm_calls=1,
    )
