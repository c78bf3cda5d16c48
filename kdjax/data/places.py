"""How messages say where a row stands: by its line, its row number or its file."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd


def row_numbers(count: int) -> pd.Index:
    """The places in a file that has no lines. They count from 0, as NumPy and pandas do."""
    return pd.RangeIndex(count, name="row")


def unit(places: pd.Index) -> str:
    return str(places.name or "line")


def place(path: Path, places: pd.Index, row: int) -> str:
    """
    >>> place(Path("x.npy"), row_numbers(5), 3)
    'x.npy, row 3'
    """
    return f"{path}, {unit(places)} {places[row]}"


def some(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
