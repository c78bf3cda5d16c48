"""Progress bars on standard error."""

import rich.console
import rich.progress


def progress_bars(show: bool | None) -> rich.progress.Progress:
    """None shows them only on a terminal."""
    console = rich.console.Console(stderr=True)
    show = console.is_terminal if show is None else show
    console.quiet = not show  # some versions of rich end even a disabled bar with a blank line
    return rich.progress.Progress(console=console, redirect_stdout=False, disable=not show)
