"""Kills `kdjax sweep` with SIGKILL, runs it again, and compares the result with an unbroken one."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.naive_bayes import GaussianNB

import kdjax
from benchmarks.page import RESULTS
from experiments.hardware import describe
from kdjax.saving import parcel
from kdjax.saving.snapshots import key_of, unpack

# Two stages, and two groups of runs in each.
_SWEEP = (
    "sweep train.csv --teacher low.csv --teacher high.csv --validation held.csv --method tc "
    "--grid hidden=32,64 --seeds 4 --steps 12000 --set trust_steps=4000"
)
_POLL_SECONDS = 0.002


def _write_files(folder: Path) -> None:
    x, y = load_digits(return_X_y=True, as_frame=True)
    private, train, held = (x.index[start::3] for start in range(3))
    for name, rows in {"low": private[y[private] <= 5], "high": private[y[private] >= 4]}.items():
        teacher = GaussianNB(var_smoothing=0.1).fit(x.loc[rows], y[rows])
        probs = pd.DataFrame(teacher.predict_proba(x.loc[train]), columns=teacher.classes_)
        probs.to_csv(folder / f"{name}.csv", index=False)
    x.loc[train].assign(label=y[train[:60]]).to_csv(folder / "train.csv", index=False)
    x.loc[held].assign(label=y).to_csv(folder / "held.csv", index=False)


def _start(out: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "kdjax", *_SWEEP.split(), "--out", out.name]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(out.with_name("compiled"))}
    pipes: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=out.parent, env=environment, **pipes)


def _finish(out: Path) -> float:
    start, process = time.monotonic(), _start(out)
    errors = process.communicate()[1].decode()
    if process.returncode or "warning:" in errors:
        sys.exit(errors)
    return time.monotonic() - start


def _saves(out: Path, *, whole: bool) -> list[Path]:
    saves = out.glob("checkpoint/[fr]*-*")
    return sorted(save for save in saves if parcel.was_finished(save) == whole)


def _snapshots(out: Path) -> dict[Any, dict[str, np.ndarray]]:
    """The furthest of each stage of each run."""
    found = [one for save in _saves(out, whole=True) for one in unpack(parcel.read(save))]
    return {key_of(one): one for one in sorted(found, key=lambda s: (s["log/step"], s["finished"]))}


def _result(out: Path) -> Any:
    """The table, the student, and every run's weights and curves in every stage, as bytes."""
    runs = {
        key: {name: array.tobytes() for name, array in snapshot.items()}
        for key, snapshot in _snapshots(out).items()
    }
    student = kdjax.load(out / "student").predict_proba(pd.read_csv(out.with_name("held.csv")))
    settings = json.loads((out / "settings.json").read_bytes())
    return (out / "runs.csv").read_bytes(), student.tobytes(), settings, runs


def _kill(out: Path, after: float, *, in_a_save: bool) -> bool:
    """Whether the sweep was still running."""
    process = _start(out)
    time.sleep(after)
    while in_a_save and process.poll() is None and not _saves(out, whole=False):
        time.sleep(_POLL_SECONDS)
    process.kill()
    process.communicate()
    return process.returncode != 0


def trials(folder: Path, at_random: int, in_saves: int) -> pd.DataFrame:
    _write_files(folder)
    _finish(folder / "cold")
    seconds, expected = _finish(folder / "unbroken"), _result(folder / "unbroken")
    steps = sum(int(s["log/step"]) for s in _snapshots(folder / "unbroken").values())
    rng, rows = np.random.default_rng(0), list[dict[str, Any]]()
    while len(rows) < at_random + in_saves:
        out = Path(tempfile.mkdtemp(dir=folder))
        after, aimed = rng.uniform(0, seconds), len(rows) >= at_random
        if not _kill(out, after, in_a_save=aimed):
            continue
        row = {
            "moment": "the next save" if aimed else "random",
            "after_seconds": after,
            "unbroken_seconds": seconds,
            "half_a_save": bool(_saves(out, whole=False)),
            "share_saved": sum(int(s["log/step"]) for s in _snapshots(out).values()) / steps,
            "resumed_seconds": _finish(out),
            "identical": _result(out) == expected,
        }
        print(row, file=sys.stderr)
        rows.append(row)
    return pd.DataFrame(rows).assign(hardware=describe())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="two kills, and no file of results")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as folder:
        table = trials(Path(folder), *((1, 1) if quick else (30, 5)))
    if not quick:
        table.to_csv(RESULTS / "kills.csv", index=False, float_format="%.3g")
    if not table["identical"].all():
        sys.exit("A resumed sweep differs from the unbroken one.")


if __name__ == "__main__":
    main()
