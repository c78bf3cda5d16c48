"""Times a training step of the conv1d student, in `kdjax.sweep` and in eager PyTorch.

    python -m benchmarks.conv1d [--quick]

kdjax shuffles, scales, clips and follows its schedule. PyTorch takes one fixed batch with fused
Adam, on lengths that need no mask, and with whichever number of threads suits it.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import joblib
import numpy as np
import optax
import pandas as pd
import torch
from torch import nn

import kdjax
from benchmarks import tables, with_kdjax
from kdjax import runtime
from kdjax.models import Conv1D
from kdjax.models.base import Variables

RUNS = 32
CLASSES = 7
LEARNING_RATE = 1e-3
_CHECKED_STEPS = 10

Train = Callable[[int], object]  # takes so many steps of every run, and waits for them


class Shape(NamedTuple):
    steps: int
    channels: int
    batch_size: int
    stride: int = 1

    def data(self, batches: int) -> tuple[np.ndarray, np.ndarray]:
        """Random rows, and a teacher's probabilities for them."""
        rng, rows = np.random.default_rng(0), batches * self.batch_size
        x = rng.standard_normal((rows, self.steps, self.channels), np.float32)
        return x, rng.dirichlet(np.full(CLASSES, 0.3), rows).astype(np.float32)


SHAPES = [Shape(96, 1, 64), Shape(448, 1, 16, stride=2), Shape(48, 76, 16)]


class Network(nn.Module):
    """`Conv1D`, from its weights, for series that every halving divides."""

    def __init__(self, model: Conv1D, params: Variables):
        super().__init__()

        def tensor(array: np.ndarray) -> nn.Parameter:
            return nn.Parameter(torch.tensor(array.T.copy()))

        self.stride = model.stride
        self.bottleneck = tensor(params["bottleneck"]["kernel"]) if "bottleneck" in params else None
        self.kernels = nn.ParameterList(
            tensor(params[f"kernel{number}"]) for number in range(model.layers + 1)
        )
        self.input_norm = nn.BatchNorm1d(params["kernel0"].shape[1], eps=1e-4, affine=False)
        self.norms = nn.ModuleList(nn.BatchNorm1d(model.hidden, eps=1e-4) for _ in self.kernels)
        self.head, self.bias = tensor(params["head"]["kernel"]), tensor(params["head"]["bias"])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        def layer(x: torch.Tensor, number: int) -> torch.Tensor:
            kernel = self.kernels[number]
            x = nn.functional.conv1d(x, kernel, padding=kernel.shape[2] // 2)
            return self.norms[number](x).relu_()

        x = x.reshape(len(x), x.shape[1] // self.stride, -1)
        x = (x if self.bottleneck is None else nn.functional.linear(x, self.bottleneck)).mT
        changes = torch.asinh(100 * torch.diff(x, prepend=x[..., :1]))
        x, means = layer(self.input_norm(torch.cat([x, changes], 1)), 0), []
        for number in range(1, len(self.kernels)):
            x = nn.functional.avg_pool1d(x, 2)
            found = layer(x, number)
            means.append(found.mean(2))
            x = x + found
        return nn.functional.linear(torch.cat(means, 1), self.head, self.bias)


def sweep(shape: Shape, batches: int) -> Callable[..., kdjax.SweepResult]:
    x, probs = shape.data(batches)
    return functools.partial(
        kdjax.sweep,
        x,
        teachers=[kdjax.Teacher.from_probs(probs)],
        model=Conv1D(stride=shape.stride),
        method="uhc",
        batch_size=shape.batch_size,
        learning_rate=LEARNING_RATE,
        progress=False,
    )


def torch_step(shape: Shape) -> Callable[[], torch.Tensor]:
    """A step in PyTorch, once it has given kdjax's losses from the same weights and batch."""
    run = functools.partial(sweep(shape, batches=1), optimizer=lambda rate: optax.adam(rate(0)))
    start = run(steps=1, learning_rate=0).student(0)
    network = Network(Conv1D(stride=shape.stride), start.variables["params"])
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
    rows, probs = shape.data(batches=1)
    x, target = torch.tensor(start.scaling(rows)), torch.tensor(probs)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(network(x), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    ours = run(steps=_CHECKED_STEPS).table["train_loss"][0]
    theirs = np.mean([step().item() for _ in range(_CHECKED_STEPS)])
    if not abs(theirs / ours - 1) < 1e-3:
        raise RuntimeError(f"The losses are {ours} and {theirs}, so the models are not alike.")
    return step


def seconds(train: Train, steps: int) -> float:
    start = time.perf_counter()
    train(steps)
    return time.perf_counter() - start


def measure(shape: Shape, runs: int, steps: int, rounds: int) -> dict[str, float]:
    """Milliseconds for a step of one run. The contenders take turns, and the median counts."""
    step, run = torch_step(shape), sweep(shape, batches=16)

    def in_torch(threads: int, steps: int) -> None:
        torch.set_num_threads(threads)
        for _ in range(steps):
            step()

    # Each has its way to train, the runs that it trains, and the steps that are timed.
    contenders: dict[str, tuple[Train, int, int]] = {
        "kdjax": (lambda steps: run(seeds=runs, steps=steps), runs, steps),
        "kdjax_one_run": (lambda steps: run(steps=steps), 1, 8 * steps),
        "torch": (functools.partial(in_torch, joblib.cpu_count()), 1, 4 * steps),
        "torch_one_thread": (functools.partial(in_torch, 1), 1, 4 * steps),
    }
    for train, _, _ in contenders.values():
        train(1)
    times = pd.DataFrame(
        {
            # The difference leaves out what a call costs once.
            name: 1000 * (seconds(train, 1 + extra) - seconds(train, 1)) / (extra * count)
            for name, (train, count, extra) in contenders.items()
        }
        for _ in range(rounds)
    )
    ratios = times[["torch", "torch_one_thread"]].min(axis=1) / times["kdjax"]
    spread = {"ratio": ratios.median(), "least_ratio": ratios.min(), "most_ratio": ratios.max()}
    return shape._asdict() | dict(times.median()) | spread


def main(quick: bool) -> None:
    jax.config.update("jax_platforms", "cpu")
    runtime.use_every_core()
    runtime.cache_compilations()
    with_kdjax.check_is_tuned()
    if quick:
        print(measure(Shape(32, 9, 4, stride=2), runs=2, steps=2, rounds=1))
        return
    rows = [measure(shape, RUNS, steps=32, rounds=5) for shape in SHAPES]
    tables.write("conv1d", pd.DataFrame(rows).assign(torch_version=torch.__version__))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tiny shape, and nothing is written")
    main(parser.parse_args().quick)
