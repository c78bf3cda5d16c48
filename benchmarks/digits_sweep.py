"""A real `kdjax sweep` in a process of its own, for the benchmarks that interrupt one."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.naive_bayes import GaussianNB

import kdjax
from kdjax.checkpoint import store
from kdjax.checkpoint.snapshots import Key, Snapshot, pack, unpack

# Two stages, and two groups of runs in each.
_SWEEP = (
    "sweep train.csv --teacher low.csv --teacher high.csv --validation held.csv --method tc "
    "--grid hidden=32,64 --seeds 4 --steps 12000 --set trust_steps=4000"
)

Process = subprocess.Popen[bytes]


def write_files(folder: Path) -> None:
    x, y = load_digits(return_X_y=True, as_frame=True)
    private, train, held = (x.index[start::3] for start in range(3))
    for name, rows in {"low": private[y[private] <= 5], "high": private[y[private] >= 4]}.items():
        teacher = GaussianNB(var_smoothing=0.1).fit(x.loc[rows], y[rows])
        probs = pd.DataFrame(teacher.predict_proba(x.loc[train]), columns=teacher.classes_)
        probs.to_csv(folder / f"{name}.csv", index=False)
    x.loc[train].assign(label=y[train[:60]]).to_csv(folder / "train.csv", index=False)
    x.loc[held].assign(label=y).to_csv(folder / "held.csv", index=False)


def start(out: Path, flags: str = "", **variables: str) -> Process:
    """`out` lies beside the files."""
    command = [sys.executable, "-m", "kdjax", *f"{_SWEEP} {flags}".split(), "--out", out.name]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_COMPILATION_CACHE_DIR": str(out.with_name("compiled")), **variables}
    pipes: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=out.parent, env=environment, **pipes)


def finish(process: Process) -> None:
    errors = process.communicate()[1].decode()
    if process.returncode or "warning:" in errors:
        sys.exit(errors)


def saves(out: Path, *, whole: bool = True) -> list[Path]:
    found = out.glob("checkpoint/[fr]*-*")
    return sorted(save for save in found if store.is_whole(save) == whole)


def steps_saved(out: Path) -> int:
    return sum(int(snapshot.log.step) for snapshot in _snapshots(out).values())


def result(out: Path) -> Any:
    """The table, the student, and every run's weights and curves in every stage, as bytes."""
    runs = {
        key: {name: array.tobytes() for name, array in pack([snapshot]).items()}
        for key, snapshot in _snapshots(out).items()
    }
    student = kdjax.load(out / "student").predict_proba(pd.read_csv(out.with_name("held.csv")))
    return (out / "runs.csv").read_bytes(), np.asarray(student).tobytes(), runs


def _snapshots(out: Path) -> dict[Key, Snapshot]:
    """The furthest of each stage of each run."""
    found = [one for save in saves(out) for one in unpack(store.read_save(save))]
    return {one.key: one for one in sorted(found, key=lambda s: (s.log.step, s.finished))}
