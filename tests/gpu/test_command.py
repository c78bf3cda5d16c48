"""`python -m benchmarks`, which a user with a card runs once, and the page that it fills."""

import json
import math
import time

from benchmarks import jobs, page
from benchmarks.jobs import Job


def test_a_job_that_fails_takes_no_other_with_it():
    planned = [
        Job("first", "functools:partial", (dict, {"seconds": 1})),
        Job("crashes in preparing", "os:_exit", (1,)),
        Job("raises in measuring", "functools:partial", (int, "x")),
        Job("last", "functools:partial", (dict, {"seconds": 2})),
    ]
    first, crashed, raised, last = dict(jobs.run(planned, math.inf, "spawn")).values()
    assert [first, last] == [{"seconds": 1}, {"seconds": 2}]
    assert "ended" in crashed["failed"] and "ended" in raised["failed"]


def test_a_job_that_hangs_is_given_up_at_the_deadline():
    results = jobs.run([Job("hangs", "time:sleep", (600,))], time.monotonic() + 0.2, "spawn")
    assert dict(results) == {"hangs": {"failed": "out of time"}}


def test_the_page_shows_what_was_missed_and_what_was_not_measured(tmp_path):
    times = {
        "kdjax, 32 runs": [9, 10, 50],
        "kdjax, 1 run": [40],
        "PyTorch eager": [900],
        "PyTorch eager, one thread": [120],
    }
    results = {
        "SYN-8": {"hardware": "a chip", "torch": "2", "loss_gap": 1e-7, "microseconds": times},
        "peak": {"hardware": "a chip", "gigaflops": {"JAX": 100, "NumPy": 200}},
        "CNN": {"failed": "out of time"},
    }
    (tmp_path / "cpu.json").write_text(json.dumps(results))
    (tmp_path / "figures").mkdir()
    page.write(tmp_path, tmp_path)
    text = (tmp_path / "speed.md").read_text(encoding="utf-8")
    assert "| SYN-8 | unmeasured | 12× | 3×, **missed** |" in text
    assert "| 10.0% |" in text and "| 40.1% |" in text  # 801,024 operations in 40 and in 10 µs
    assert "CNN failed (out of time)" in text
    assert "Nothing here has been measured on a GPU" in text
