"""Writes the folders in `ledgers`: `python tests/budget/stored.py FOLDER`.

The committed ones are from release 6d9d35f, so these sweeps must never change. Their rows have
twins, and a flag beside a one-hot code. Only the ledger and `sweep.json` are kept of each.
"""

import contextlib
import sys
from pathlib import Path

import numpy as np

import kdjax

KIND = np.arange(24) % 3
X = np.c_[np.arange(24) % 18 / 8, KIND == 1, np.eye(3)[KIND]].astype("f4")
BUDGETS = (12, 64)


def predict(rows):
    return np.c_[rows[:, 0] / 4, 1 - rows[:, 0] / 4]


def options(folder, queries):
    training = {"method": "uhc", "model": kdjax.models.MLP(8), "steps": 2, "devices": 1}
    return {"queries": queries, "checkpoint_dir": folder, **training}


if __name__ == "__main__":
    for queries in BUDGETS:
        own = options(Path(sys.argv[1]) / f"queries-{queries}", queries)
        with contextlib.suppress(ZeroDivisionError):
            kdjax.sweep(X, teachers=kdjax.Teacher(predict, [0, 1]), callback=lambda _: 1 / 0, **own)
