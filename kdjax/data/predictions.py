"""A teacher's saved predictions, lined up with the rows of the data."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from kdjax.data.columns import require, unique_ids
from kdjax.data.files import form_of, open_table
from kdjax.data.npy import read_npy
from kdjax.data.places import place, row_numbers
from kdjax.data.rows import Rows
from kdjax.errors import InputError


@dataclass(frozen=True)
class Predictions:
    """A teacher's file. Whether its numbers are probabilities is for `Teacher` to judge."""

    path: Path
    probs: np.ndarray
    names: tuple[str, ...]
    """The header's class names. An array has none."""
    header: str
    """Where they stand."""
    lines: pd.Index
    """The place in the file of the answer for each row of the data."""


def read_predictions(path: str | Path, data: Rows, id_column: str | None = None) -> Predictions:
    """Reads a teacher's answers for the rows of `data`: by id, or else in the same order."""
    path = Path(path)
    if form_of(path) == "npy":
        return _from_array(path, data)
    table = open_table(path)
    id_ = require(table, id_column, "--id-column")
    names = {column: name for column, name in table.names.items() if column != id_}
    if not names:
        raise InputError(f"{table.header}: the header names no class.")
    probs, text, index = table.read(list(names), [] if id_ is None else [id_], keep_gaps=False)

    if id_ is None:
        numbers = all(re.match(r"\d", name) for name in names.values())
        line = table.header.rpartition(", line ")[2]
        hint = f" Line {line} was read as its header of class names." * (numbers and line.isdigit())
        _check_count(path, len(probs), data, hint)
        _check_index(path, index, data)
        order = np.arange(len(probs))
    else:
        order = _join(path, unique_ids(path, text[id_]), data)
    return Predictions(path, probs[order], tuple(names.values()), table.header, text.index[order])


def _from_array(path: Path, data: Rows) -> Predictions:
    probs = read_npy(path)
    if probs.dtype.kind not in "biuf" or probs.ndim not in (1, 2):
        raise InputError(
            f"{path} holds {probs.dtype} of shape {probs.shape}. Save numbers, as [rows, classes]."
        )
    _check_count(path, len(probs), data)
    return Predictions(path, probs.reshape(len(probs), -1), (), str(path), row_numbers(len(probs)))


def _check_count(path: Path, count: int, data: Rows, hint: str = "") -> None:
    if count != len(data.values):
        raise InputError(
            f"{path} has {count:,} rows, but {data.path} has {len(data.values):,}. A teacher's "
            f"file needs a row for each row of the data, in order or joined by --id-column.{hint}"
        )


def _check_index(path: Path, index: pd.Series | None, data: Rows) -> None:
    """Refuses a saved index that shows the rows to be other ones, or in another order."""
    if index is None:
        return
    have = index.to_numpy(object, na_value="")
    if data.index is not None:
        want = data.index.to_numpy(object, na_value="")
    else:
        want = np.arange(len(have)).astype(str).astype(object)
        if set(have) != set(want):  # Any other index says nothing about the order.
            return
    if (differ := have != want).any():
        row = int(differ.argmax())
        raise InputError(
            f"{place(path, index.index, row)}: the pandas index is {have[row]!r}, but that of "
            f"{data.place(row)} is {want[row]!r}. Join the files with --id-column, or, if the "
            "rows are in the same order, save the teacher's file with index=False."
        )


def _join(path: Path, ids: pd.Series, data: Rows) -> np.ndarray:
    assert data.ids is not None
    order = pd.Index(ids).get_indexer(data.ids)
    if (missing := order < 0).any():
        row = int(missing.argmax())
        raise InputError(
            f"{path} lacks {missing.sum():,} of the data's ids, first {data.ids.iloc[row]!r} "
            f"({data.place(row)}). Its own ids look like {ids.iloc[0]!r}. "
            "Add the rows, or spell the ids alike."
        )
    return order
