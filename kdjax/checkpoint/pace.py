"""When to save."""

import contextlib
import time
from collections.abc import Iterator

_FIRST_SECONDS = 2.0
_LONGEST_SECONDS = 600.0
_SHARE_AT_RISK = 0.05
_SHARE_SAVING = 0.01


def seconds_between_saves(elapsed: float, cost: float) -> float:
    """A few at first. Then enough for saving to be cheap, and a twentieth of the time so far.

    >>> [seconds_between_saves(elapsed, cost=0.25) for elapsed in (0, 8, 100, 1000, 86400)]
    [2.0, 8, 25.0, 50.0, 600.0]
    """
    cheap = min(cost / _SHARE_SAVING, elapsed)
    return max(_FIRST_SECONDS, cheap, min(_SHARE_AT_RISK * elapsed, _LONGEST_SECONDS))


class Pace:
    """The clock runs from when `due` is first asked."""

    def __init__(self) -> None:
        self._start: float | None = None
        self._wait = seconds_between_saves(0, 0)

    def due(self) -> bool:
        return self._elapsed() >= self._wait

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        before = self._elapsed()
        yield
        after = self._elapsed()
        self._wait = after + seconds_between_saves(after, cost=after - before)

    def _elapsed(self) -> float:
        self._start = self._start or time.monotonic()
        return time.monotonic() - self._start
