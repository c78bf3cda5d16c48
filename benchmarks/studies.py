"""The sweeps on which pruning is measured. Each distils a forest by Hinton's method."""

from typing import NamedTuple

import numpy as np

from benchmarks.workloads import Workload

Labelled = tuple[np.ndarray, np.ndarray]


class Study(NamedTuple):
    data: str
    work: Workload
    steps: int
    grid: dict[str, list[float]]

    @property
    def name(self) -> str:
        return f"{self.data}, {self.work.kind.upper()}"

    def shrunk(self) -> "Study":
        return self._replace(steps=27, grid={"learning_rate": self.grid["learning_rate"]})


class Data(NamedTuple):
    """`probs` are the teacher's answers about the training rows."""

    train: Labelled
    probs: np.ndarray
    validation: Labelled
    test: Labelled


class Pick(NamedTuple):
    """The time and steps that a search took, and the accuracies of the student that it chose."""

    seconds: float
    steps: int
    validation: float
    test: float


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
