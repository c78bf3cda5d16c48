"""Writes what `test_versions.py` opens: `python tests/checkpoint/stored.py FOLDER`.

Committed checkpoints are of this sweep, so it must never change.
"""

import contextlib
import itertools
import json
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import kdjax
from kdjax.progress import Progress

Y = np.arange(24) % 3
X = ((np.arange(24 * 6).reshape(24, 6) * 7 % 11) / 8 + Y[:, None]).reshape(24, 3, 2)
STEPS_LEFT = 2 * 4


def sweep(folder=None):
    answers = np.array([[0.75, 0.25], [0.125, 0.875], [0.5, 0.5]])
    return kdjax.sweep(
        X,
        Y,
        teachers=[kdjax.Teacher.from_probs(answers[(Y - k) % 3], [k, k + 1]) for k in (0, 1)],
        model=kdjax.models.LSTM(hidden=2),
        method=kdjax.methods.TC(trust_steps=4, trust_epochs=1),
        validation=(X[:6], Y[:6]),
        seeds=2,
        steps=8,
        batch_size=6,
        learning_rate=0.05,
        devices=1,
        checkpoint_dir=folder,
    )


def write(folder):
    """A checkpoint from halfway through the second stage, and what the unbroken sweep gives."""
    pauses = itertools.count(1)

    def advance(self, steps):
        if next(pauses) == 4:
            signal.raise_signal(signal.SIGINT)

    with mock.patch.object(Progress, "advance", advance), contextlib.suppress(KeyboardInterrupt):
        sweep(folder)
    unbroken = sweep()
    unbroken.student(1).save(folder / "student")
    expected = {
        "history": unbroken.history.to_dict("list"),
        "probs": unbroken.student(1).predict_proba(X[:3]).tolist(),
    }
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    write(Path(sys.argv[1]))
