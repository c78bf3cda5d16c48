"""The `kdjax` command: parse, call the library, print."""

import atexit
import gc
import warnings
from collections.abc import Sequence

import typer

from kdjax.cli.commands import app
from kdjax.cli.console import say
from kdjax.errors import DivergedError, InputError, on_command_line

__all__ = ["main"]


def main(args: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status."""
    on_command_line.set()
    atexit.register(gc.freeze)  # A last search for garbage would take most of a second.
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        try:
            return app(args, prog_name="kdjax", standalone_mode=False) or 0
        except typer.TyperException as error:
            say(f"error: {error.format_message()}")
        except (InputError, DivergedError, OSError) as error:
            # A note says which teacher raised it, and on which rows.
            say(" ".join([f"error: {error}", *getattr(error, "__notes__", ())]))
        except (MemoryError, RuntimeError) as error:
            # XLA has no class of its own for this.
            if isinstance(error, RuntimeError) and "out of memory" not in str(error).lower():
                raise
            say("error: Out of memory. Use fewer runs or rows, or a smaller model or batch.")
        finally:
            on_command_line.clear()
    return 2
