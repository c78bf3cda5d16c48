"""A teacher's saved predictions, lined up with the rows of the data."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from kdjax.data.arrays import read_npy
from kdjax.data.datafile import DataFile, place, row_numbers
from kdjax.data.files import form_of
from kdjax.data.numbers import Cells
from kdjax.data.sheet import open_sheet
from kdjax.data.tables import ParquetTable, Table, TextTable, unique_ids
from kdjax.data.writing import unescaped
from kdjax.errors import InputError

_PREDICTION = "prediction"
_DEFER = "defer"


@dataclass(frozen=True)
class Predictions:
    """A teacher's file. Whether its numbers are probabilities is for `Teacher` to judge."""

    probs: np.ndarray
    names: tuple[str, ...]
    """The header's class names. An array has none."""
    header: str
    """Where they stand."""
    lines: pd.Index
    """The place in the file of the answer for each row of the data."""


def read_predictions(
    path: str | Path, data: DataFile, id_column: str | None = None, *, keep_blank: bool = False
) -> Predictions:
    """Reads a teacher's answers for the rows of `data`: by id, or else in the same order.

    With `keep_blank`, a row that has no answer becomes a row of NaN rather than an error.
    """
    path = Path(path)
    form = form_of(path)
    if form == "npy":
        return _from_array(path, data)
    if form not in ("text", "parquet"):
        raise InputError(f"{path} is no file of probabilities. Save them as CSV, Parquet or .npy.")
    table = ParquetTable(path) if form == "parquet" else TextTable(open_sheet(path))
    id_ = table.require(id_column, "--id-column")
    if id_column is None and data.ids is not None and _PREDICTION in table.names.values():
        [id_] = table.find([str(data.ids.name)])  # A student names images by their files.
    names, cells, index = _read_answers(table, id_, data)

    probs, lines = cells.numbers, cells.text.index
    if id_ is not None:
        order = _join(path, unique_ids(path, cells.text[id_]), data)
        probs, lines = probs[order], lines[order]
    elif len(probs) < len(data.values) == len(probs) + len(cells.blank_lines):
        lines = lines.union(cells.blank_lines)
        probs = pd.DataFrame(probs, cells.text.index).reindex(lines).to_numpy()
    else:
        _check_count(path, len(probs), data, _count_hint(table, names, cells))
        _check_index(path, index, data)
    _check_gaps(path, probs, names, lines, keep_blank)
    return Predictions(probs, names, table.header, lines)


def _read_answers(
    table: Table, id_: int | None, data: DataFile
) -> tuple[tuple[str, ...], Cells, pd.Series | None]:
    """The class names, the cells and the saved index."""
    ids = [] if id_ is None else [id_]
    names = {column: name for column, name in table.names.items() if column != id_}
    if not names:
        raise InputError(f"{table.header}: the header names no class.")

    # A student's predictions have a column of the likeliest class before the probabilities.
    likeliest = next((column for column in names if names[column] == _PREDICTION), max(names))
    classes = {column: name for column, name in names.items() if column > likeliest}
    if len(classes) > 1:
        cells, index = table.read(list(classes), [likeliest, *ids], keep_gaps=True)
        if cells.text[likeliest].dropna().isin(list(classes.values())).all():
            before = (name for column, name in names.items() if column < likeliest)
            if strays := [name for name in before if name != _DEFER]:
                raise InputError(
                    f"{table.header}: the column {strays[0]!r} is no class. "
                    "Name it with --id-column, or remove it."
                )
            text = cells.text[ids].map(unescaped, na_action="ignore")
            return tuple(map(unescaped, classes.values())), cells._replace(text=text), index

    first, *others = names.values()
    # `numpy.savetxt` starts the header with "# ", or with whatever mark it was given.
    is_marked = first.startswith("# ") or (first[0] == "#" and first[1:] in data.spellings)
    if is_marked and not any(name.startswith("#") for name in others):
        first = first[1:].strip()
    return (first, *others), *table.read(list(names), ids, keep_gaps=True)


def _check_gaps(
    path: Path, probs: np.ndarray, names: tuple[str, ...], lines: pd.Index, keep_blank: bool
) -> None:
    gaps = np.isnan(probs)
    blank = gaps.all(axis=1)
    if blank.any() and not keep_blank:
        raise InputError(
            f"{place(path, lines, int(blank.argmax()))}: the row has no probabilities. "
            "Fill it in or, if the teacher has no answer there, add :missing=skip to its --teacher."
        )
    if len(partial := np.argwhere(gaps & ~blank[:, np.newaxis])):
        row, column = partial[0]
        raise InputError(
            f"{place(path, lines, row)}, column {names[column]!r}: the value is missing or NaN. "
            "Put a number there, such as 0."
        )


def _count_hint(table: Table, names: tuple[str, ...], cells: Cells) -> str:
    """What may explain a wrong number of rows."""
    line = table.header.rpartition(", line ")[2]
    if line.isdigit() and all(re.match(r"\d", name) for name in names):
        return f" Line {line} was read as its header of class names."
    if cells.blank_lines:
        return f" Blank lines, such as line {cells.blank_lines[0]}, were not counted."
    return ""


def _from_array(path: Path, data: DataFile) -> Predictions:
    probs = read_npy(path)
    if probs.dtype.kind not in "biuf" or probs.ndim not in (1, 2):
        raise InputError(
            f"{path} holds {probs.dtype} of shape {probs.shape}. Save numbers, as [rows, classes]."
        )
    _check_count(path, len(probs), data)
    return Predictions(probs.reshape(len(probs), -1), (), str(path), row_numbers(len(probs)))


def _check_count(path: Path, count: int, data: DataFile, hint: str = "") -> None:
    if count != len(data.values):
        raise InputError(
            f"{path} has {count:,} rows, but {data.path} has {len(data.values):,}. A teacher's "
            f"file needs a row for each row of the data, in order or joined by --id-column.{hint}"
        )


def _check_index(path: Path, index: pd.Series | None, data: DataFile) -> None:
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


def _join(path: Path, ids: pd.Series, data: DataFile) -> np.ndarray:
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
