"""Finished work is kept, so that an interrupted experiment carries on where it stopped."""

import hashlib
import io
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import kdjax
from experiments.datasets import cache_dir
from experiments.datasets.cache import cached
from experiments.hardware import describe


def cell(name: str, recipe: object, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
    """The table that `compute` gives, computed once for each `name` and `repr(recipe)`.

    It gains the columns `hardware` and `cpu_seconds`, each row's share of the processor time.
    """

    def timed() -> dict[str, np.ndarray]:
        print(f"Computing {name}", file=sys.stderr)
        start = time.process_time()
        table = compute()
        seconds = (time.process_time() - start) / len(table)
        jax.clear_caches()  # hundreds of compiled programs would use up the process's memory maps
        table = table.assign(cpu_seconds=seconds, hardware=describe())
        return {"csv": np.array(table.to_csv(index=False))}

    stored = cached("cell", [name.encode(), repr(recipe).encode()], timed)
    return pd.read_csv(io.StringIO(str(stored["csv"])))


def version(method: kdjax.methods.Method) -> str:
    """Part of a recipe. `auto` may change from one release to the next, and other methods not."""
    if not isinstance(method, kdjax.methods.Auto):
        return ""
    package = Path(kdjax.__file__).parent
    sources = sorted([*package.glob("methods/auto/*.py"), *package.glob("geometry/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def student(name: str, recipe: object, train: Callable[[], kdjax.Student]) -> kdjax.Student:
    """The model that `train` gives, trained once for each `name` and `repr(recipe)`."""
    folder = (
        cache_dir() / "teachers" / hashlib.sha256(f"{name}{recipe!r}".encode()).hexdigest()[:16]
    )
    if not (folder / "student.json").exists():
        print(f"Training {name}", file=sys.stderr)
        train().save(folder)
    return kdjax.load(folder)
