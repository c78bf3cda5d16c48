"""The runs of experiments/tc_authors.py and mnist_grid.py, written plainly in eager PyTorch."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

import kdjax
from benchmarks.jobs import Result
from benchmarks.with_torch import DEVICE, THREADS, Network, check_platform
from benchmarks.workloads import Workload
from experiments import mmnist, mnist_grid, tc_authors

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


def _tc(task: tc_authors.Task, steps: int | None, seed: int) -> float:
    series, y = task.data
    split, test = tc_authors.parts(y, seed)
    frames = [frame.reindex(columns=range(1, 7)) for frame in task.probs]
    probs = _tensor(np.nan_to_num(np.stack(frames, 1)).astype(np.float32))
    knows = _tensor(np.stack([frame.notna().all() for frame in frames], 1)[y - 1]).float()
    x, work = _scaled(series[..., None], split.train), Workload("lstm", (60, 1), 32, 6, hidden=16)

    def trust_loss(logits: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return 2 * binary_cross_entropy_with_logits(logits, knows[rows])

    trust = _train(work._replace(classes=2), x, split.labelled, trust_loss, steps or 500)
    target = (trust(x).detach().sigmoid().softmax(1)[..., None] * probs).sum(1)
    student = _train(
        work, x, split.train, lambda z, rows: cross_entropy(z, target[rows]), steps or 1500
    )
    return float(np.mean(student(x).argmax(1).cpu().numpy()[test] + 1 == y[test]))


def _dkdhtl(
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


def _runs(task: tc_authors.Task | mnist_grid.Task, quick: bool) -> list[Run]:
    """Those of the sweep's runs that differ in more than their seed, or for TC all of them."""
    if isinstance(task, tc_authors.Task):
        steps = 10 if quick else None
        return [functools.partial(_tc, task, steps, seed) for seed in tc_authors.SEEDS]
    epochs = 1 if quick else mnist_grid.EPOCHS
    points = [p for p in itertools.product(*mmnist.GRID.values()) if p[0] + p[1] <= 1]
    return [functools.partial(_dkdhtl, task, epochs, *point) for point in points]


def warm_up(task: tc_authors.Task | mnist_grid.Task, jax_platform: str) -> None:
    """PyTorch's first steps import much and start CUDA, which is not to count against it."""
    check_platform(jax_platform)
    _runs(task, quick=True)[0]()


def measure(task: tc_authors.Task | mnist_grid.Task, quick: bool) -> Result:
    """The median run, with every core or with one, whichever is faster."""

    def timed(run: Run, threads: int) -> tuple[float, float]:
        torch.set_num_threads(threads)
        start = time.perf_counter()
        return run(), time.perf_counter() - start

    torch.manual_seed(0)
    runs, threads = _runs(task, quick), THREADS
    if quick or DEVICE != "cpu":
        runs = runs[::4]  # On a GPU, eager PyTorch would spend much of the command's time.
    elif THREADS > 1:
        threads = min((THREADS, 1), key=lambda threads: timed(runs[0], threads)[1])
    scores, times = zip(*(timed(run, threads) for run in runs), strict=True)
    return {
        "torch_seconds_a_run": np.median(times),
        "torch_threads": threads,
        "torch_runs_timed": len(times),
        "torch_accuracy": np.mean(scores),
    }
