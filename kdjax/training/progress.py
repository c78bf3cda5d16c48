"""A progress bar on standard error."""

from typing import Any, Self

import rich.console
import rich.progress


class Progress:
    """A bar for each stage, over the steps of all runs. None shows it only on a terminal."""

    def __init__(self, show: bool | None):
        console = rich.console.Console(stderr=True)
        show = console.is_terminal if show is None else show
        self._bars = (
            rich.progress.Progress(console=console, redirect_stdout=False) if show else None
        )

    def __enter__(self) -> Self:
        if self._bars:
            self._bars.start()
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._bars:
            self._bars.stop()

    def start(self, stage: int, steps: int) -> None:
        if self._bars:
            self._bars.add_task(f"Training, stage {stage + 1}", total=steps)

    def advance(self, steps: int) -> None:
        if self._bars:
            self._bars.advance(self._bars.task_ids[-1], int(steps))
