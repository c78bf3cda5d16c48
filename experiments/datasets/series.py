"""Sets of the UCR archive, and the Teacher Coordinator paper's four sets and two teachers."""

import importlib.util
import io
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from experiments.datasets.archives import read_file
from experiments.datasets.lookup import find
from experiments.datasets.rows import Rows
from kdjax.data import read_ucr
from kdjax.errors import InputError

UCR_URL = "https://www.timeseriesclassification.com/aeon-toolkit"
HAR_URL = (
    "https://archive.ics.uci.edu/static/public/240/human+activity+recognition+using+smartphones.zip"
)
_UCR_NAMES = {"SYN": "SyntheticControl", "PED": "MelbournePedestrian", "ELEC": "ElectricDevices"}
SERIES = (*_UCR_NAMES, "HAR")


def load_series(name: str) -> tuple[Rows, Rows]:
    """The training and test rows of "SYN", "PED", "ELEC" or "HAR".

    `x` is float32 `[rows, steps]` and `y` counts from 1. PED holds raw counts with gaps, so it
    goes through `fill_gaps` and then log1p.
    """
    if name not in SERIES:
        raise InputError(f"There is no series set {name!r}: choose from {', '.join(SERIES)}.")
    return _load_part(name, "train"), _load_part(name, "test")


def load_ucr(name: str) -> tuple[Rows, Rows]:
    """The training and test rows of a set of equally long series, by its name in the archive."""
    train, test = (_as_rows(*_read_ucr(name, part)) for part in ("train", "test"))
    return train, test


def load_ska_teachers() -> tuple[pd.DataFrame, pd.DataFrame]:
    """The probabilities that the authors' two teachers give SYN's test rows, a column a class."""
    origin = "the teachers of github.com/jida-thada/SKA, run on SyntheticControl's test rows,"
    first, second = (
        pd.read_csv(find(f"ska-teachers/teacher{k}.csv", origin=origin)).rename(columns=int)
        for k in (1, 2)
    )
    return first, second


def fill_gaps(x: np.ndarray) -> np.ndarray:
    """Interpolates each row's NaNs linearly, holding its first and last values out to the ends.

    >>> fill_gaps(np.array([[np.nan, 1, np.nan, 4, np.nan]])).tolist()
    [[1.0, 1.0, 2.5, 4.0, 4.0]]
    """
    empty = np.flatnonzero(np.isnan(x).all(axis=1))
    if empty.size:
        raise InputError(f"Series {empty[0]} has no values at all.", row=int(empty[0]))
    return pd.DataFrame(x.T).interpolate(limit_direction="both").to_numpy().T


def _load_part(name: str, part: str) -> Rows:
    x, y = _read_har(part) if name == "HAR" else _read_ucr(_UCR_NAMES[name], part)
    if name == "PED":
        x = np.log1p(fill_gaps(x))
    return _as_rows(x, y)


def _as_rows(x: np.ndarray, y: np.ndarray) -> Rows:
    return Rows(np.array(x, np.float32, order="C"), np.array(y, np.int64))


def _read_ucr(name: str, part: str) -> tuple[np.ndarray, np.ndarray]:
    stem = f"{name}_{part.upper()}"
    tables = (f"ucr/{name}/{stem}{suffix}" for suffix in (".tsv", ".tsv.gz", ".txt"))
    url = f"{UCR_URL}/{name}.zip"
    source = find(f"ucr/{name}.zip", *tables, url=url, shipped=_in_aeon(f"{name}/{stem}.ts"))
    if source.suffix != ".zip":
        return read_ucr(source)
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, f"{stem}.txt")
        table.write_bytes(read_file(source, table.name))
        return read_ucr(table)


def _in_aeon(name: str) -> Path | None:
    """Where aeon would keep a data file. Its package is not imported."""
    spec = importlib.util.find_spec("aeon")
    return Path(spec.origin).parent / "datasets" / "data" / name if spec and spec.origin else None


def _read_har(part: str) -> tuple[np.ndarray, np.ndarray]:
    source = find("har/har.zip", "har/UCI HAR Dataset", url=HAR_URL)
    x = np.loadtxt(io.BytesIO(read_file(source, f"{part}/X_{part}.txt")), ndmin=2)
    y = np.loadtxt(io.BytesIO(read_file(source, f"{part}/y_{part}.txt")), np.int64, ndmin=1)
    if len(x) != len(y):
        raise InputError(f"{source} has {len(x)} {part} rows but {len(y)} labels.")
    return x, y
