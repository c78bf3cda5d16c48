"""Turns a sheet's cells into numbers, or says which cell is not one."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from kdjax.data.arrays import FILL_REMEDY
from kdjax.data.sheet import Sheet
from kdjax.errors import InputError

_DECIMAL_COMMA = r"[-+−]?\d*,\d+(?:[eE][-+]?\d+)?"
_THOUSANDS_COMMA = r"[-+−]?[1-9]\d{0,2},\d{3}"
_GAPS = ("nan", "na", "n/a", "null", "?")
_TRUTH_VALUES = {"true": "1", "false": "0"}  # As `pandas.get_dummies` writes them.
_TO_PLAIN = {
    ".": str.maketrans({"−": "-"}),
    ",": str.maketrans({"−": "-", ",": ".", ".": ","}),
}


def read_numbers(
    sheet: Sheet, columns: Mapping[int, str], *, header: bool, keep_gaps: bool = False
) -> tuple[np.ndarray, pd.DataFrame]:
    """The numbers in some columns, and the text in the others, indexed by line.

    Args:
        sheet: The file.
        columns: The positions to read, in the order wanted, each with its name for messages.
        header: Whether the first row holds names.
        keep_gaps: Whether a missing value becomes NaN rather than an error.
    """
    others = [column for column in range(len(sheet.first_row)) if column not in columns]
    cells = sheet.cells(header=header, text=others)
    decimal = "," if _has_decimal_commas(sheet, cells, columns) else "."
    if decimal == ",":
        cells = sheet.cells(header=header, text=others, decimal=decimal)

    numbers = cells[list(columns)]
    parsed = {
        column: _parse(sheet.path, text, columns[column], decimal)
        for column, text in _text_columns(cells, columns)
    }
    if parsed:
        numbers = pd.DataFrame({column: parsed.get(column, cells[column]) for column in columns})
    values = numbers.to_numpy(np.float64, na_value=np.nan)

    def refuse(bad: np.ndarray, problem: str, remedy: str) -> None:
        if bad.any():
            row, column = np.unravel_index(bad.argmax(), bad.shape)
            where = _place(sheet.path, cells.index[row], list(columns.values())[column])
            count = f" ({bad.sum():,} such cells)" if bad.sum() > 1 else ""
            raise InputError(f"{where}: {problem}{count}. {remedy}.")

    remedy = "Put a number there, or remove the row"
    if not keep_gaps:
        refuse(np.isnan(values), "the value is missing or NaN", remedy if header else FILL_REMEDY)
    refuse(np.abs(values) > np.finfo(np.float32).max, "the value is infinite or too large", remedy)
    return values, cells[others]


def _place(path: Path, line: int, column: str) -> str:
    return f"{path}, line {line}, column {column}"


def _text_columns(
    cells: pd.DataFrame, columns: Mapping[int, str]
) -> Iterator[tuple[int, pd.Series]]:
    """Those of the columns that pandas could not parse by itself."""
    text = cells.select_dtypes(exclude="number")
    return ((column, text[column]) for column in text if column in columns)


def _has_decimal_commas(sheet: Sheet, cells: pd.DataFrame, columns: Mapping[int, str]) -> bool:
    doubt = None
    for column, text in _text_columns(cells, columns):
        commas = text[text.str.fullmatch(_DECIMAL_COMMA, na=False)]
        if commas.empty:
            continue
        # Spreadsheets separate with semicolons just where the comma is the decimal mark.
        if sheet.separator == ";" or not commas.str.fullmatch(_THOUSANDS_COMMA).all():
            return True
        doubt = doubt or InputError(
            f"{_place(sheet.path, commas.index[0], columns[column])}: the comma in "
            f"{commas.iloc[0]!r} may mark decimals or thousands. Write numbers as 1234.5."
        )
    if doubt:
        raise doubt
    return False


def _parse(path: Path, text: pd.Series, column: str, decimal: str) -> pd.Series:
    plain = text.str.lower().str.translate(_TO_PLAIN[decimal]).replace(_TRUTH_VALUES)
    numbers = pd.to_numeric(plain, errors="coerce")
    bad = text[numbers.isna() & text.notna() & ~plain.isin(_GAPS)]
    if bad.empty:
        return numbers
    if numbers.isna().all() and not bad.iloc[0][0].isdigit():
        remedy = (
            "Encode or remove the column, or give --label-column, --id-column or --group-column "
            "if it is one of those"
        )
    elif decimal == ",":
        remedy = "This file has decimal commas: write 1234,5, with no units or thousands marks"
    else:
        remedy = "Write 1234.5, with no units or thousands marks, under one row of column names"
    where = _place(path, bad.index[0], column)
    raise InputError(f"{where}: {bad.iloc[0][:40]!r} is not a number. {remedy}.")
