"""Times whole processes, imports and compilation included, with no compilation cache."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import pandas as pd

from benchmarks import tables
from experiments.hardware import describe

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


def _seconds(*args: str) -> float:
    start = time.perf_counter()
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    subprocess.run([sys.executable, *args], env=environment, check=True)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            "one TC run on SYN, 500 + 6,000 steps (target: 15 s)": ("-c", _ONE_TC_RUN),
            "`kdjax demo` (target: 60 s)": ("-m", "kdjax", "demo", "--out", folder),
        }
        table = pd.DataFrame(
            {
                "process": name,
                "seconds, median of 3": round(
                    statistics.median(_seconds(*args) for _ in range(3)), 1
                ),
                "hardware": describe(),
            }
            for name, args in commands.items()
        )
    table.to_csv(tables.FOLDER / "cold-start.csv", index=False)


if __name__ == "__main__":
    main()
