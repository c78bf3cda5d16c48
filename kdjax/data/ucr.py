"""The layout of the UCR time series archive: no header, a series a line, its label first."""

from pathlib import Path

import numpy as np
import pandas as pd

from kdjax.data.classes import clean_labels, resolve_classes
from kdjax.data.numbers import read_numbers
from kdjax.data.rows import Rows
from kdjax.data.sheet import Sheet, open_sheet
from kdjax.errors import InputError


def read_ucr(path: str | Path) -> tuple[np.ndarray, np.ndarray]:
    """Reads a UCR `.tsv` or blank-separated `.txt` file, gzipped or not.

    Returns:
        The series as float32 `[N, T]`, with NaN in their gaps, and the `[N]` labels. Labels that
        are all whole numbers become integers, and an empty label becomes None.
    """
    rows = read_series(open_sheet(path), keep_gaps=True)
    return np.ascontiguousarray(rows.values, np.float32), rows.y(resolve_classes([rows.spellings]))


def read_series(sheet: Sheet, *, length: int | None = None, keep_gaps: bool = False) -> Rows:
    """Reads a sheet with no header. Given the series' `length`, it may also lack the labels."""
    width = _width(sheet)
    if length is not None and width not in (length, length + 1):
        raise InputError(
            f"{sheet.path} has {width} columns, but the student takes {length} values a row, "
            "with or without a label before them."
        )
    first = 0 if width == length else 1
    if width == first:
        raise InputError(f"{sheet.path} has one column. Each line needs a label and then values.")
    columns = {column: str(column + 1) for column in range(first, width)}
    values, text = read_numbers(sheet, columns, header=False, keep_gaps=keep_gaps)
    labels = clean_labels(sheet.path, text[0]) if first else pd.Series(None, text.index)
    return Rows(sheet.path, values, labels, is_series=True)


def _width(sheet: Sheet) -> int:
    """The number of columns, less the empty ones that a separator at the end of each line adds."""
    if sheet.first_row[-1]:
        return len(sheet.first_row)
    return sheet.cells(header=False, text=()).dropna(axis="columns", how="all").columns[-1] + 1
