"""The progress of training."""

from typing import Any, Self

from kdjax.console import progress_bars


class Progress:
    """A bar for each stage, over the steps of all runs. None shows it only on a terminal."""

    def __init__(self, show: bool | None):
        self._bars = progress_bars(show)

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._bars.stop()

    def start(self, stage: int, steps: int, done: int) -> None:
        self._bars.add_task(f"Training, stage {stage + 1}", total=steps, completed=done)

    def advance(self, steps: int) -> None:
        self._bars.advance(self._bars.task_ids[-1], int(steps))
