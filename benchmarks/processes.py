"""The jobs that are whole processes: cold starts, and the kernel's tests."""

import statistics
import subprocess
import sys
import tempfile
import time

import joblib

from benchmarks.jobs import Measure, Result
from experiments.datasets import load_series, load_ska_teachers
from experiments.hardware import describe
from experiments.options import CHECKOUT

_MOST_TEST_WORKERS = 8
_ONE_TC_RUN = """
import numpy as np, kdjax
from experiments.datasets import load_series, load_ska_teachers
from experiments.tc_authors import parts

x, y = load_series("SYN")[1]
split, test = parts(y, seed=0)
teachers = [kdjax.Teacher.from_probs(probs) for probs in load_ska_teachers()]
result = kdjax.sweep(
    x, y, teachers=teachers, splits={"80/20": split}, model=kdjax.models.LSTM(hidden=8),
    method="tc", trust_steps=500, steps=6000, batch_size=8, learning_rate=0.01,
)
print(np.mean(result.best.predict(x[test]) == y[test]))
"""


def prepare_cold_start(quick: bool) -> Measure:
    """Times processes from start to end, with their imports and compilation."""
    load_series("SYN")  # Downloads are not timed.
    load_ska_teachers()

    def seconds(*args: str) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, *args], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start

    def demo() -> float:
        with tempfile.TemporaryDirectory() as folder:
            return seconds("-m", "kdjax", "demo", "--out", folder)

    def measure() -> Result:
        repeats = range(1 if quick else 3)
        times = {
            "tc": statistics.median(seconds("-c", _ONE_TC_RUN) for _ in repeats),
            "demo": statistics.median(demo() for _ in repeats),
        }
        return {"hardware": describe(), "seconds": times}

    return measure


def prepare_kernel_tests(quick: bool) -> Measure:
    command = [sys.executable, "-m", "pytest", "-q", "--slow", "tests/kernels/test_lstm.py"]
    workers = min(_MOST_TEST_WORKERS, joblib.cpu_count())
    command += ["-k", "everything"] if quick else ["-n", str(workers)]

    def measure() -> Result:
        tests = subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True)
        summary = tests.stdout.strip().rpartition("\n")[2]
        if tests.returncode:
            print(tests.stdout, file=sys.stderr, flush=True)
            return {"failed": summary or "pytest did not start"}
        return {"hardware": describe(), "summary": summary}

    return measure
