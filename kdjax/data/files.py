"""Chooses the reader for a data file."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kdjax.data.header import has_header
from kdjax.data.rows import Rows
from kdjax.data.sheet import Sheet, open_sheet
from kdjax.data.table import LABEL_COLUMN, read_table
from kdjax.data.ucr import read_series
from kdjax.errors import InputError

_UCR_SUFFIXES = (".tsv", ".txt")


def read_rows(path: str | Path, *, label_column: str | None = None) -> Rows:
    """Reads a table with a header, or a UCR file."""
    sheet = open_sheet(path)
    if has_header(sheet, [label_column or LABEL_COLUMN]):
        return read_table(sheet, label_column=label_column)
    if label_column or not _may_be_ucr(sheet):
        raise _no_header(sheet)
    return read_series(sheet)


def read_rows_like(
    path: str | Path,
    feature_names: Sequence[str] | None,
    shape: Sequence[int],
    *,
    label_column: str | None = None,
) -> Rows:
    """Reads more rows for a student, labelled or not, matching by name features that have one."""
    sheet = open_sheet(path)
    size = math.prod(shape)
    if has_header(sheet, [label_column or LABEL_COLUMN, *(feature_names or ())]):
        rows = read_table(sheet, label_column=label_column, features=feature_names)
    elif feature_names is None and (_may_be_ucr(sheet) or len(sheet.first_row) == size):
        rows = read_series(sheet, length=size)
    else:
        raise _no_header(sheet)
    if feature_names is not None:
        return rows
    if rows.values.shape[1] != size:
        raise InputError(
            f"{path} has {rows.values.shape[1]} columns of features, but the student takes {size}."
        )
    return replace(rows, values=rows.values.reshape(-1, *shape), feature_names=None)


def _may_be_ucr(sheet: Sheet) -> bool:
    # Elsewhere, a file with no header may as well have its labels last, or have none.
    return sheet.path.name.lower().removesuffix(".gz").endswith(_UCR_SUFFIXES)


def _no_header(sheet: Sheet) -> InputError:
    return InputError(
        f"{sheet.path}, line {sheet.first_line}: numbers stand where the column names should. "
        "Add a header that names every column."
    )
