"""Kills `kdjax sweep` with SIGKILL, runs it again, and compares the result with an unbroken one."""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import digits_sweep as sweep
from benchmarks import tables

_POLL_SECONDS = 0.002


def _run(out: Path) -> float:
    start = time.monotonic()
    sweep.finish(sweep.start(out))
    return time.monotonic() - start


def _kill(out: Path, after: float, *, in_a_save: bool) -> bool:
    """Whether the sweep was still running."""
    process = sweep.start(out)
    time.sleep(after)
    while in_a_save and process.poll() is None and not sweep.saves(out, whole=False):
        time.sleep(_POLL_SECONDS)
    process.kill()
    process.communicate()
    return process.returncode != 0


def trials(folder: Path, at_random: int, in_saves: int) -> pd.DataFrame:
    sweep.write_files(folder)
    _run(folder / "cold")
    seconds = _run(unbroken := folder / "unbroken")
    expected, steps = sweep.result(unbroken), sweep.steps_saved(unbroken)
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
            "half_a_save": bool(sweep.saves(out, whole=False)),
            "share_saved": sweep.steps_saved(out) / steps,
            "resumed_seconds": _run(out),
            "identical": sweep.result(out) == expected,
        }
        print(row, file=sys.stderr)
        rows.append(row)
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="two kills, and no file of results")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as folder:
        table = trials(Path(folder), *((1, 1) if quick else (30, 5)))
    if not quick:
        tables.write("kills", table)
    if not table["identical"].all():
        sys.exit("A resumed sweep differs from the unbroken one.")


if __name__ == "__main__":
    main()
