"""The limit and the checks that the binary formats share."""

import importlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd

from kdjax.data.classes import clean_labels
from kdjax.data.places import place, row_numbers
from kdjax.data.rows import Rows
from kdjax.errors import InputError
from kdjax.problem import lazy

MAX_BYTES = 2**32
FILL_REMEDY = "Put a number there, or close the gaps in series with --fill interpolate"


def check_size(path: Path, size: int, remedy: str = "Use fewer rows") -> None:
    """Refuses a file, from the number of bytes that it says it holds."""
    if size > MAX_BYTES:
        raise InputError(
            f"{path} unpacks to {size / 2**30:,.1f} GiB, past the limit of "
            f"{MAX_BYTES / 2**30:g} GiB. {remedy}."
        )


def import_extra(module: str, extra: str, path: Path) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"To read {path}, run `pip install 'kdjax[{extra}]'`.") from error


def check_values(
    values: np.ndarray, where: Callable[[tuple[int, ...]], str], *, keep_gaps: bool
) -> None:
    """Refuses what float32 cannot hold. `where` names the place of an index into `values`."""

    def refuse(bad: np.ndarray, start: int, problem: str) -> None:
        if bad.any():
            row, *within = map(int, np.unravel_index(bad.argmax(), bad.shape))
            raise InputError(f"{where((start + row, *within))}: the value is {problem}.")

    if values.dtype.kind != "f":
        return
    for block in lazy.blocks(np.arange(len(values)), values):
        part, start = values[block[0] : block[-1] + 1], int(block[0])
        if not keep_gaps:
            refuse(np.isnan(part), start, f"missing or NaN. {FILL_REMEDY}")
        too_large = np.abs(part) > np.finfo(np.float32).max
        refuse(too_large, start, "infinite or too large. Put a number there, or remove the row")


def as_text(column: pd.Series) -> pd.Series:
    """Typed labels or ids, as a text file would hold them.

    >>> as_text(pd.Series([1.0, None, 2.5])).tolist()
    ['1', <NA>, '2.5']
    """

    def text(value: object) -> str:
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace")
        # A gap among integers turns them all into floats.
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)

    cells = [None if gap else text(v) for v, gap in zip(column, column.isna(), strict=True)]
    return pd.Series(cells, column.index, "string").str.strip().replace("", pd.NA)


def array_labels(path: Path, labels: np.ndarray) -> pd.Series:
    """A vector of labels, in which NaN or empty text is no label."""
    if labels.ndim == 0 or labels.size != len(labels):
        raise InputError(
            f"{path} holds labels of shape {labels.shape}. Save one class name a row: "
            "for one-hot labels, `y.argmax(axis=1)`."
        )
    cells = pd.Series(labels.ravel().tolist(), row_numbers(len(labels)), object)
    return clean_labels(path, as_text(cells))


def array_rows(
    path: Path, values: np.ndarray, labels: np.ndarray | None = None, *, keep_gaps: bool = False
) -> Rows:
    """Checks an array whose first axis counts the rows."""
    if values.dtype.kind not in "biuf":
        raise InputError(f"{path} holds {values.dtype}, not plain numbers. Encode it first.")
    if values.ndim < 2 or not values.size:
        raise InputError(f"{path} has shape {values.shape}; it must be [rows, features, ...].")
    places = row_numbers(len(values))
    check_values(
        values, lambda at: f"{place(path, places, at[0])}, at {list(at[1:])}", keep_gaps=keep_gaps
    )
    names = pd.Series(None, places) if labels is None else array_labels(path, labels)
    if len(names) != len(values):
        raise InputError(f"{path} has {len(values):,} rows, but {len(names):,} labels.")
    return Rows(path, values, names)
