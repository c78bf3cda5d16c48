"""Calls to a teacher that may be slow or fail: several at once, and again after a wait."""

import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any

import numpy as np

from kdjax.problem.rows import RawRows, select
from kdjax.teachers.teacher import Teacher

_LONGEST_WAIT = 60

#: A call to make. The event is set once another has failed, and it should give up.
Job = Callable[[threading.Event], None]


def call(
    teacher: Teacher, question: RawRows, charge: Callable[[int], int], stop: threading.Event
) -> tuple[Any, int]:
    """The teacher's answer, and how many of the first rows of `question` it is about.

    Before each try, `charge` is told how many rows are about to be sent, and says how many may be.
    """
    reached = False  # Only a failure of the teacher itself is worth another try.

    def attempt() -> tuple[Any, int]:
        nonlocal reached
        reached = False
        if stop.is_set() or not (count := charge(len(question))):
            return None, 0
        rows = select(question, np.arange(count))  # a copy, since a teacher may work in place
        rows = rows if teacher.preprocess is None else teacher.preprocess(rows)
        reached = True
        return teacher.predict(rows), count

    if not teacher.retries:
        return attempt()

    import tenacity

    def sleep(seconds: float) -> None:
        stop.wait(seconds)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: reached and isinstance(error, Exception)),
        stop=tenacity.stop_after_attempt(1 + teacher.retries),
        wait=tenacity.wait_random_exponential(teacher.backoff, max=_LONGEST_WAIT),
        sleep=sleep,
        reraise=True,
    )
    return retrying(attempt)


def run(jobs: Iterable[Job], concurrency: int) -> None:
    """Does `jobs`, so many at once. After a failure, those under way finish and no other starts."""
    stop = threading.Event()
    if concurrency == 1:
        for job in jobs:
            job(stop)
        return
    with futures.ThreadPoolExecutor(concurrency, "kdjax-teacher") as pool:
        running: set[futures.Future[None]] = set()

        def wait_for_one() -> None:
            for done in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                running.remove(done)
                done.result()

        try:
            for job in jobs:
                running.add(pool.submit(job, stop))
                if len(running) == concurrency:
                    wait_for_one()
            while running:
                wait_for_one()
        finally:
            stop.set()
