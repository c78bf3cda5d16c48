"""The shapes that are timed, and the speed to reach on them."""

import math
from typing import NamedTuple

import numpy as np

CNN_CHANNELS = (32, 64)


class Workload(NamedTuple):
    kind: str
    row_shape: tuple[int, ...]
    batch_size: int
    classes: int
    hidden: int = 8
    layers: int = 1
    directions: int = 1

    def data(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Random rows, and a teacher's probabilities for them."""
        rng = np.random.default_rng(0)
        x = rng.standard_normal((rows, *self.row_shape), np.float32)
        return x, rng.dirichlet(np.full(self.classes, 0.3), rows).astype(np.float32)

    def shrunk(self) -> "Workload":
        """The same model on so little data that only compiling takes time."""
        row_shape = (5, self.row_shape[1]) if self.kind == "lstm" else self.row_shape
        return self._replace(row_shape=row_shape, batch_size=4)

    def flops(self) -> int:
        """The multiplications and additions in the matrix products of one training step.

        Each product is done forward, for the weights' gradient and for its input's, though the
        rows themselves need no gradient.
        """
        first, *others = self._products()
        return 2 * self.batch_size * (2 * first + 3 * sum(others))

    def _products(self) -> list[int]:
        """The multiplications for one row in each product of the forward pass."""
        if self.kind == "mlp":
            return [math.prod(self.row_shape) * self.hidden, self.hidden * self.classes]
        if self.kind == "lstm":
            (steps, features), width = self.row_shape, self.hidden * self.directions
            inputs = [features] + [width] * (self.layers - 1) + [self.hidden] * self.layers
            return [*(steps * size * 4 * width for size in inputs), width * self.classes]
        (side, _, depth), products = self.row_shape, []
        for channels in CNN_CHANNELS:
            side = (side - 2) // 2  # Only the positions that pooling reads are counted.
            products.append((2 * side) ** 2 * 9 * depth * channels)
            depth = channels
        return [*products, side**2 * depth * self.classes]


LSTM_SHAPES = {
    "SYN": Workload("lstm", (60, 1), 8, 6),
    "PED": Workload("lstm", (24, 1), 16, 10, layers=3),
    "HAR": Workload("lstm", (561, 1), 32, 6, layers=2),
    "ELEC": Workload("lstm", (96, 1), 64, 7, layers=2),
    "ICU": Workload("lstm", (48, 76), 32, 2, directions=2),
}
LSTMS = {
    f"{name}-{hidden}": work._replace(hidden=hidden)
    for hidden in (8, 16)
    for name, work in LSTM_SHAPES.items()
}
WORKLOADS = LSTMS | {
    "MLP": Workload("mlp", (784,), 128, 10, hidden=128),
    "CNN": Workload("cnn", (28, 28, 1), 128, 10),
}
GRID_RUNS = 81  # dkdHTL's 27 settings with three seeds
LEARNING_RATE = 1e-3


class Contender(NamedTuple):
    name: str
    runs: int = 1

    def __str__(self) -> str:
        if self.name.startswith("PyTorch"):
            return self.name
        return f"{self.name}, 1 run" if self.runs == 1 else f"{self.name}, {self.runs} runs"


# PyTorch trains runs one after another, so each takes the time of the first.
EAGER = Contender("PyTorch eager")
ONE_THREAD = Contender("PyTorch eager, one thread")
GRAPH = Contender("PyTorch graph")


class Target(NamedTuple):
    """On each workload, a step of one run should be `ratio` times as fast as the rival's."""

    workloads: tuple[str, ...]
    ours: Contender
    rival: Contender
    ratio: float


_PAPERS = ("SYN-8", "PED-8", "HAR-8", "ELEC-8")  # the Teacher Coordinator paper's models
TARGETS = {
    "cpu": [
        Target(tuple(LSTMS), Contender("kdjax", 32), Contender("kdjax scan", 32), 5),
        Target(tuple(LSTMS), Contender("kdjax", 32), EAGER, 10),
        Target(tuple(LSTMS), Contender("kdjax"), EAGER, 4),
        Target(("CNN",), Contender("kdjax", 32), EAGER, 1.3),
        Target(("CNN",), Contender("kdjax"), EAGER, 1),
    ],
    "gpu": [
        Target(_PAPERS, Contender("kdjax", 256), GRAPH, 100),
        Target(_PAPERS, Contender("kdjax", 256), Contender("Flax", 256), 15),
        Target(_PAPERS, Contender("kdjax"), GRAPH, 1),
        Target(("MLP",), Contender("kdjax", GRID_RUNS), GRAPH, 30),
        Target(("CNN",), Contender("kdjax", GRID_RUNS), GRAPH, 3),
    ],
}
#: Against eager PyTorch, for the whole TC sweep on a CPU.
TC_TARGETS = {"warm": 10, "cold": 3}


def comparisons(platform: str) -> dict[str, list[Contender]]:
    """For each workload, the contenders that the platform's targets name."""
    found: dict[str, list[Contender]] = {}
    for target in TARGETS[platform]:
        for name in target.workloads:
            found.setdefault(name, []).extend([target.ours, target.rival])
    extra = [ONE_THREAD] if platform == "cpu" else []
    return {name: list(dict.fromkeys([*named, *extra])) for name, named in found.items()}
