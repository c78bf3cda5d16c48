"""The sweeps on which pruning is measured. Each distils a forest by Hinton's method."""

from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from benchmarks.workloads import Workload

Labelled = tuple[np.ndarray, np.ndarray]


class Range(NamedTuple):
    low: float
    high: float
    log: bool = False

    def distribution(self) -> Any:
        if self.log:
            return stats.loguniform(self.low, self.high)
        return stats.uniform(self.low, self.high - self.low)


class Study(NamedTuple):
    """Its `grid` has lists, or else ranges from which so many `samples` are drawn."""

    data: str
    work: Workload
    steps: int
    grid: dict[str, Any]
    samples: int | None = None
    seed: int = 0

    @property
    def name(self) -> str:
        return f"{self.data}, {self.work.kind.upper()}"

    def shrunk(self) -> "Study":
        if self.samples:
            return self._replace(steps=27, samples=4)
        return self._replace(steps=27, grid={"learning_rate": self.grid["learning_rate"]})


class Data(NamedTuple):
    """`probs` are the teacher's answers about the training rows."""

    train: Labelled
    probs: np.ndarray
    validation: Labelled
    test: Labelled


class Pick(NamedTuple):
    """The time and steps that a search took, and the accuracies of the student that it chose.

    kdjax also counts its `compilations` of the training steps, and then those of `every` kind.
    """

    seconds: float
    steps: int
    validation: float
    test: float
    compilations: int | None = None
    every: int | None = None


_LOSS: dict[str, list[float]] = {"temperature": [1, 2, 4], "weight": [0.1, 0.3, 1]}
STUDIES = [
    Study(
        "MNIST",
        Workload("mlp", (784,), 128, 10, hidden=128),
        1500,
        _LOSS | {"learning_rate": [0.001, 0.003, 0.01], "weight_decay": [0, 0.1, 1]},
    ),
    Study(
        "Letter",
        Workload("mlp", (16,), 128, 26, hidden=128),
        5000,
        _LOSS | {"learning_rate": [0.003, 0.01, 0.03], "hidden": [128, 256, 512]},
    ),
    Study(
        "ELEC",
        Workload("lstm", (96, 1), 64, 7, hidden=16),
        1500,
        _LOSS | {"learning_rate": [0.003, 0.01, 0.03], "hidden": [8, 16, 32]},
    ),
]

SPACE = {
    "learning_rate": Range(1e-4, 1e-1, log=True),
    "weight_decay": Range(1e-3, 1, log=True),
    "b2": Range(0.9, 0.999),
    "dropout": Range(0, 0.5),
    "temperature": Range(1, 8, log=True),
}
# Of the built-in models, only the MLP has dropout.
SEARCHES = [
    Study("MNIST", Workload("mlp", (784,), 128, 10, hidden=128), 1500, SPACE, 64),
    Study("Letter", Workload("mlp", (16,), 128, 26, hidden=128), 5000, SPACE, 64),
    Study("ELEC", Workload("mlp", (96,), 64, 7, hidden=128), 1500, SPACE, 64),
]
