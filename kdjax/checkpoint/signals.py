"""Holds back SIGTERM and Ctrl-C until the work is saved."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any, Self


class Stopped(BaseException):
    """Unwinds a sweep that was told to stop."""


class Signals:
    """Inside it, a signal raises `Stopped`. On the way out, the signal takes its usual course."""

    def __init__(self) -> None:
        self.caught: int | None = None
        self._deferring = 0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._catch)
        return self

    def __exit__(self, *exception: Any) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self.caught is not None:
            try:
                signal.raise_signal(self.caught)
            except KeyboardInterrupt as interrupt:
                raise interrupt from None
            sys.exit(128 + self.caught)  # the handler returned, but there is no sweep to return to

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Inside it, a signal only sets `caught`."""
        self._deferring += 1
        try:
            yield
        finally:
            self._deferring -= 1
        if self.caught is not None and not self._deferring:
            raise Stopped

    def hold(self) -> None:
        """From now on nothing raises `Stopped`."""
        self._deferring += 1

    def _catch(self, number: int, frame: Any) -> None:
        first, self.caught = self.caught is None, number
        if number == signal.SIGINT:
            signal.signal(number, self._handlers[number])  # a second Ctrl-C does not wait
        if first and not self._deferring:
            raise Stopped
