"""Times the steps of several contenders, in turns."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple


class Trainer(NamedTuple):
    """`train(steps)` takes so many steps of every run, a multiple of `unit`, and waits for them."""

    train: Callable[[int], object]
    runs: int
    unit: int = 1

    def seconds(self, steps: int) -> float:
        start = time.perf_counter()
        self.train(steps)
        return time.perf_counter() - start


def microseconds(
    trainers: Mapping[str, Trainer], least_seconds: float, rounds: int
) -> dict[str, list[float]]:
    """For each round, the time of a step of one run. The trainers must have compiled."""
    extra = {name: _extra_steps(trainer, least_seconds) for name, trainer in trainers.items()}
    times: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(rounds):
        for name, trainer in trainers.items():
            # The difference leaves out what a call costs once.
            seconds = trainer.seconds(trainer.unit + extra[name]) - trainer.seconds(trainer.unit)
            times[name].append(round(1e6 * seconds / extra[name] / trainer.runs, 3))
    return times


def _extra_steps(trainer: Trainer, least: float) -> int:
    """How many more steps make a call long enough to stand out from the short one's noise."""
    base = trainer.seconds(trainer.unit)
    least = max(least, min(2 * base, 1.0))
    extra = trainer.unit
    while (took := trainer.seconds(trainer.unit + extra) - base) < least:
        extra *= max(2, min(10, round(1.2 * least / max(took, 1e-3))))
    return extra
