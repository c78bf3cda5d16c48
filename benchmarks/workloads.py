"""The shapes that are timed, and the speed to reach on them."""

from typing import NamedTuple

import numpy as np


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

    def lstm_flops(self) -> int:
        """The multiplications and additions in the matrix products of one forward and backward."""
        steps, features = self.row_shape
        inputs = [features] + [self.hidden * self.directions] * (self.layers - 1)
        weights = sum((width + self.hidden) * 4 * self.hidden for width in inputs)
        return 3 * 2 * weights * self.directions * steps * self.batch_size


WORKLOADS = {
    "SYN": Workload("lstm", (60, 1), 8, 6),
    "PED": Workload("lstm", (24, 1), 16, 10, layers=3),
    "HAR": Workload("lstm", (561, 1), 32, 6, layers=2),
    "ELEC": Workload("lstm", (96, 1), 64, 7, layers=2),
    "ICU": Workload("lstm", (48, 76), 32, 2, hidden=16, directions=2),
    "MLP": Workload("mlp", (784,), 128, 10, hidden=128),
    "CNN": Workload("cnn", (28, 28, 1), 128, 10),
}
GRID_RUNS = 81  # dkdHTL's 27 settings with three seeds
LEARNING_RATE = 1e-3
PAPER_SHAPES = ("SYN", "PED", "HAR", "ELEC")

#: Platform, workload, runs, the rival and its runs, and the ratio to reach.
TARGETS = [
    *(("gpu", name, 256, "PyTorch graph", 1, 100) for name in PAPER_SHAPES),
    *(("gpu", name, 256, "Flax", 256, 15) for name in PAPER_SHAPES),
    *(("gpu", name, 1, "PyTorch graph", 1, 1) for name in PAPER_SHAPES),
    ("gpu", "MLP", GRID_RUNS, "PyTorch graph", 1, 30),
    ("gpu", "CNN", GRID_RUNS, "PyTorch graph", 1, 3),
    *(
        ("cpu", n, 32, "PyTorch eager", 1, x)
        for n, x in zip(PAPER_SHAPES, (6, 8, 2, 3), strict=True)
    ),
    ("cpu", "CNN", 1, "PyTorch eager", 1, 0.8),
]
