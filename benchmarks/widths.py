"""Times whole sweeps as users run them, with validation every epoch, and how busy the card is."""

import contextlib
import functools
import os
import statistics
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import softmax

import kdjax
from benchmarks import with_kdjax
from benchmarks.jobs import Measure, Result
from benchmarks.workloads import WORKLOADS
from experiments.hardware import describe

_MOST_SEEDS = 4
_SAMPLE_SECONDS = 0.2


class Study(NamedTuple):
    workload: str
    rows: int
    validation_rows: int
    epochs: int
    widths: tuple[int, ...]


STUDIES = {
    "validated": Study("MLP", 50_000, 10_000, 30, (256,)),  # the size of MNIST
    "width": Study("ELEC-8", 7_000, 2_000, 5, (1, 8, 64, 256, 1024)),  # and of ElectricDevices
}


def prepare(name: str, quick: bool) -> Measure:
    with_kdjax.start(quick)
    study = STUDIES[name]
    work = WORKLOADS[study.workload]
    if quick:
        work, study = work.shrunk(), Study(study.workload, 20, 10, 2, (8,))
    x, y, logits = work.labelled(study.rows + study.validation_rows)
    train, held = slice(study.rows), slice(study.rows, None)
    sweep = functools.partial(
        kdjax.sweep,
        x[train],
        y[train],
        teachers=[kdjax.Teacher.from_probs(softmax(logits[train], axis=1))],
        validation=(x[held], y[held]),
        model=with_kdjax.model(work),
        method="hinton",
        epochs=study.epochs,
        batch_size=work.batch_size,
        devices=with_kdjax.devices(),
        progress=False,
    )

    def timed(runs: int) -> Result:
        seeds = min(runs, _MOST_SEEDS)
        rates = np.geomspace(1e-4, 1e-2, runs // seeds).tolist()
        with utilisation() as samples:
            start = time.perf_counter()
            sweep(grid={"learning_rate": rates}, seeds=seeds)
            seconds = time.perf_counter() - start
        busy = statistics.mean(samples) if samples else None
        return {"runs": runs, "seconds": seconds, "runs_a_second": runs / seconds, "busy": busy}

    for runs in study.widths:
        timed(runs)  # compiles
    return lambda: {
        "hardware": describe(),
        "data": "generated",
        "sweeps": [timed(runs) for runs in study.widths],
    }


@contextlib.contextmanager
def utilisation() -> Iterator[list[float]]:
    """Gathers the driver's samples of the share of the time in which a kernel was running.

    A profiler would slow the host, and so add to the waits that this is meant to show.
    """
    samples: list[float] = []
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = [f"--id={card}", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    done = threading.Event()

    def watch() -> None:
        while jax.default_backend() == "gpu" and not done.wait(_SAMPLE_SECONDS):
            answer = subprocess.run(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True)
            if answer.stdout.strip().isdigit():  # A card that keeps no such count gives "[N/A]".
                samples.append(int(answer.stdout) / 100)

    with ThreadPoolExecutor(1) as thread:
        watching = thread.submit(watch)
        try:
            yield samples
        finally:
            done.set()
        watching.result()
