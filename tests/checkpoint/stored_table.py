"""Writes the folder `table`: `python tests/checkpoint/stored_table.py FOLDER`.

The committed one is from release 6d9d35f, whose model "auto" gave every table 48 bins. It stopped
after half of its steps.
"""

import contextlib
import itertools
import signal
import sys
from unittest import mock

import numpy as np

import kdjax
from kdjax.progress import Progress

X = np.c_[np.arange(2000) * 7 % 101, np.arange(2000) % 3] / 8
Y = (X[:, 0] > 6).astype(int)
STEPS = 100


def fit(folder=None):
    small = {"hidden": 2, "layers": 1, "embedding": 1, "steps": STEPS, "devices": 1}
    return kdjax.fit(X, Y, model="auto", method="supervised", checkpoint_dir=folder, **small)


if __name__ == "__main__":
    pauses = itertools.count(1)

    def advance(self, steps):
        if next(pauses) == 2:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with mock.patch.object(Progress, "advance", advance), contextlib.suppress(KeyboardInterrupt):
        fit(sys.argv[1])
