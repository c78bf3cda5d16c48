"""Times the sweeps of experiments/tc_authors.py and mnist_grid.py, and the same runs in PyTorch.

Both sides shuffle, clip, follow the cosine schedule and, on MNIST, validate every epoch. kdjax's
times are of the whole call: cold, with compilation, and again warm.
"""

import argparse
import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

import kdjax
from benchmarks.with_torch import DEVICE, Network
from benchmarks.workloads import Workload
from experiments import mmnist, mnist_grid, records, tc_authors
from experiments.datasets import load_series, load_ska_teachers
from experiments.hardware import describe
from kdjax import runtime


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


def tc_in_torch(seed: int) -> float:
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
    student = _train(work, x, split.train, lambda z, rows: cross_entropy(z, target[rows]), 1500)
    return float(np.mean(student(x).argmax(1).cpu().numpy()[test] + 1 == y[test]))


def dkdhtl_in_torch(task: mnist_grid.Task, lam: float, delta: float, temperature: float) -> float:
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
    _train(work, x, train, loss, mnist_grid.EPOCHS * -(-len(train) // work.batch_size), validate)
    return max(scores)


def _timed(function: Callable[..., float], *args: Any) -> tuple[float, float]:
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--torch-runs", type=int, help="time only so many of a sweep's, and scale up"
    )
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results")
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    runtime.use_every_core()
    torch.manual_seed(0)

    task = mnist_grid.prepare()
    points = [p for p in itertools.product(*mmnist.GRID.values()) if p[0] + p[1] <= 1]
    sweeps: dict[str, tuple[Callable[[], float], Callable[..., float], list[Any]]] = {
        "TC on SYN": (
            lambda: tc_authors.run()["accuracy"].mean(),
            tc_in_torch,
            [(seed,) for seed in tc_authors.SEEDS],
        ),
        "dkdHTL grid on MNIST": (
            lambda: mnist_grid.run(task)["grid_val_accuracy"].mean(),
            dkdhtl_in_torch,
            [(task, *point) for _ in mnist_grid.SEEDS for point in points],
        ),
    }
    rows = []
    for name, (ours, theirs, runs) in sweeps.items():
        (_, cold), (accuracy, warm) = _timed(ours), _timed(ours)
        timed = [_timed(theirs, *run) for run in runs[: options.torch_runs]]
        scores, times = zip(*timed, strict=True)
        rows.append(
            {
                "sweep": name,
                "hardware": describe(),
                "runs": len(runs),
                "kdjax_cold_seconds": cold,
                "kdjax_warm_seconds": warm,
                "torch_seconds": np.median(times) * len(runs),
                "torch_runs_timed": len(times),
                "kdjax_accuracy": accuracy,
                "torch_accuracy": np.mean(scores),
            }
        )
    print(
        records.update(pd.DataFrame(rows), options.results / "sweeps.csv", ["hardware"]).to_string()
    )


if __name__ == "__main__":
    main()
