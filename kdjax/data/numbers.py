"""Turns a sheet's cells into numbers, or says which cell is not one."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from kdjax.data.datafile import FILL_REMEDY, place
from kdjax.data.sheet import Sheet, is_unnamed, share_of_numbers
from kdjax.errors import InputError, warn
from kdjax.problem.cells import DATE, GAPS, TIME, TRUTH_VALUES, as_category, kind_of, parse_numbers

_DECIMAL_COMMA = r"[-+−]?\d*,\d+(?:[eE][-+]?\d+)?"
_THOUSANDS = r"[-+−]?[1-9]\d{0,2}[.,]\d{3}"
_SWAPPED_MARKS = str.maketrans(",.", ".,")
_TOTAL = re.compile(r"((grand|sub)\W?)?(totals?|sum):?", re.IGNORECASE)
_SUMMARY = re.compile(rf"{_TOTAL.pattern}|(mean|average|avg):?", re.IGNORECASE)


class Cells(NamedTuple):
    """A table's rows. `text` has the other columns by position, and is indexed by place."""

    numbers: np.ndarray
    text: pd.DataFrame
    blank_lines: Sequence[int] = ()


class Raw(NamedTuple):
    """Lets features be missing, or be text.

    Attributes:
        text: The features that are text even if they look like numbers.
        is_sample: Whether training has settled what each feature holds, so that nothing is to be
            concluded from these rows.
    """

    text: Collection[int] = ()
    is_sample: bool = False


def read_numbers(
    sheet: Sheet,
    columns: Mapping[int, str],
    *,
    header: bool,
    keep_gaps: bool,
    raw: Raw | None = None,
) -> Cells:
    """The numbers in some columns, and the text in the others, for the rows that are not blank.

    Args:
        sheet: The file.
        columns: The positions to read, in the order wanted, each with its name for messages.
        header: Whether the first row holds names.
        keep_gaps: Whether a missing value becomes NaN rather than an error.
        raw: If it is given, those of `columns` that hold no numbers are returned as text.
    """
    start = sheet.second_line if header else sheet.first_line
    features, positions = columns, range(len(sheet.first_row))
    columns = {at: name for at, name in features.items() if not (raw and at in raw.text)}
    all_rows = sheet.cells(start, [column for column in positions if column not in columns])
    is_sample = raw is not None and raw.is_sample
    if raw and not is_sample:
        columns = _numeric(sheet, all_rows, columns)
    others = [column for column in positions if column not in columns]
    decimal = "," if _has_decimal_commas(sheet, all_rows, columns) else "."
    if decimal == ",":
        all_rows = sheet.cells(start, others, decimal)
    cells = all_rows.dropna(how="all")
    last_line = sheet.content.rstrip(b"\n").count(b"\n") + 1  # Editors leave empty lines after it.
    blank = [line for line in all_rows.index.difference(cells.index) if line <= last_line]
    if sheet.every_row and (empty := sheet.empty_rows(blank)):
        fate = "taken for rows whose values are all missing" if raw else "skipped"
        warn(f"{sheet.path}: lines of empty cells, first line {empty[0]}, are {fate}.")
        cells = all_rows.loc[cells.index.union(empty)] if raw else cells
    if cells.empty:
        raise InputError(f"{sheet.path} has a header but no rows.")
    _check_stray_cells(sheet, cells, features, header=header, keep_gaps=keep_gaps)
    if not is_sample:
        _check_last_row(sheet, cells, features, keep_gaps=keep_gaps)
    if header and not (keep_gaps or raw):
        _check_filled(sheet, cells, features)
    check_summary_rows(sheet.path, cells, columns)

    numbers = cells[list(columns)]
    parsed = {
        column: _parse(sheet.path, text, columns[column], decimal, raw=bool(raw))
        for column, text in numbers.select_dtypes(exclude="number").items()
    }
    if parsed:
        numbers = pd.DataFrame({column: parsed.get(column, cells[column]) for column in columns})
    values = numbers.to_numpy(np.float64, na_value=np.nan)
    if decimal == "." and _may_be_thousands(sheet, values):
        _check_points(sheet, sheet.cells(start, range(len(sheet.first_row))), columns)

    def refuse(bad: np.ndarray, problem: str, remedy: str) -> None:
        if bad.any():
            row, column = np.unravel_index(bad.argmax(), bad.shape)
            where = _place(sheet.path, cells.index[row], list(columns.values())[column])
            count = f" ({bad.sum():,} such cells)" if bad.sum() > 1 else ""
            raise InputError(f"{where}: {problem}{count}. {remedy}.")

    remedy = "Put a number there, or remove the row"
    if not (keep_gaps or raw):
        refuse(np.isnan(values), "the value is missing or NaN", remedy if header else FILL_REMEDY)
    refuse(np.abs(values) > np.finfo(np.float32).max, "the value is infinite or too large", remedy)
    return Cells(values, cells[others].astype("string"), blank)


def _numeric(sheet: Sheet, cells: pd.DataFrame, columns: Mapping[int, str]) -> dict[int, str]:
    """Those of `columns` that hold numbers. One with no value may hold anything in other rows."""
    text = cells[list(columns)].select_dtypes(exclude="number")
    others = {column for column, words in text.items() if kind_of(words) != "number"}
    filled = cells.notna().to_numpy().any(axis=0)
    if filled.any() and (empty := [column for column in columns if not filled[column]]):
        where = _place(sheet.path, sheet.first_line, columns[empty[0]])
        warn(f"{where}: there is no value under this name, so the student learns nothing from it.")
        others.update(empty)
    return {column: name for column, name in columns.items() if column not in others}


def is_word(cell: str) -> bool:
    """Whether a cell holds something that is neither a number, a truth value nor a gap."""
    return cell.lower() not in ("", *GAPS, *TRUTH_VALUES) and not share_of_numbers([cell])


def _place(path: Path, line: int, column: str) -> str:
    return f"{path}, line {line}, column {column}"


def _check_stray_cells(
    sheet: Sheet, cells: pd.DataFrame, columns: Mapping[int, str], *, header: bool, keep_gaps: bool
) -> None:
    """Refuses a cell beside the table, which would make other cells seem to be missing."""
    counts, last = cells.notna().to_numpy().sum(axis=0), max(columns, default=0)
    if header:
        # Only an index, left of the named columns, may have no name.
        unnamed = np.array([is_unnamed(name) for name in sheet.first_row])
        for column in np.flatnonzero(unnamed & (counts > 0)):
            if column > unnamed.argmin():
                raise InputError(
                    f"{sheet.path}, line {cells[column].first_valid_index()}: column {column + 1} "
                    f"has a value, but no name on line {sheet.first_line}. Name the column, or "
                    "look for a stray cell or separator."
                )
    elif not keep_gaps and last and counts[last] == 1 and counts[last - 1] == len(cells) > 2:
        raise InputError(
            f"{sheet.path}, line {cells[last].first_valid_index()}: no other line has a value in "
            f"column {last + 1}. Look for a stray cell or separator."
        )


def _check_last_row(
    sheet: Sheet, cells: pd.DataFrame, columns: Mapping[int, str], *, keep_gaps: bool
) -> None:
    """Refuses a note below the table."""
    final = cells.iloc[-1].dropna()
    if len(final) == 1 and min(cells.shape) > 1:
        text, is_feature = str(final.iloc[0]), final.index[0] in columns
        # A word that other rows have too is a category.
        is_note = is_word(text) and (cells[final.index[0]] == text).sum() == 1
        if (is_feature and is_note) or not (is_feature or keep_gaps):
            raise InputError(
                f"{sheet.path}, line {cells.index[-1]}: {text[:40]!r} stands alone in the last "
                "row. Remove what is below the table, or complete the row."
            )


def _check_filled(sheet: Sheet, cells: pd.DataFrame, columns: Mapping[int, str]) -> None:
    filled = cells.notna().to_numpy().any(axis=0)
    if len(cells) > 1 and (empty := [column for column in columns if not filled[column]]):
        raise InputError(
            f"{_place(sheet.path, sheet.first_line, columns[empty[0]])}: there is no value "
            "under this name. Fill the column, or remove the name."
        )


def check_summary_rows(path: Path, cells: pd.DataFrame, features: Collection[int]) -> None:
    """Refuses a row of totals or means, which spreadsheets put among the last three."""
    text = cells.select_dtypes(exclude="number")
    numbers = cells[list(features)].select_dtypes("number").to_numpy(np.float64, na_value=np.nan)
    for row in range(max(len(cells) - 3, 2), len(cells)):
        above, own = numbers[:row], numbers[row]
        # A word that other rows have too is a class.
        words = [
            cell
            for column, cell in text.iloc[row].items()
            if isinstance(cell, str)
            and _SUMMARY.fullmatch(cell)
            and (text[column] == cell).sum() == 1
        ]
        if any(map(_TOTAL.fullmatch, words)) or _sums_up(own, above, is_named=bool(words)):
            raise InputError(
                f"{place(path, cells.index, row)}: this row looks like the total or mean of those "
                "above it. Remove it, or move it higher up if it is data."
            )


def _sums_up(row: np.ndarray, above: np.ndarray, *, is_named: bool) -> bool:
    """Whether a row holds the sums of those above or, if it is named as a summary, their means."""
    row, above = row[~np.isnan(row)], above[:, ~np.isnan(row)]
    counts, above = (~np.isnan(above)).sum(axis=0), np.where(np.isnan(above), 0, above)
    with np.errstate(invalid="ignore", over="ignore"):
        sums = above.sum(axis=0)
        if is_named:
            return bool(len(row)) and np.allclose(row, sums / counts, rtol=0.02, atol=0.01)
        if not np.allclose(row, sums, rtol=1e-6, atol=0):
            return False
    # A few small numbers can add up by chance, and so can those of both signs.
    is_telling = (above >= 0).all(axis=0) & (np.count_nonzero(above, axis=0) > 2)
    is_telling |= (row % 1 > 0) & (above != row).all(axis=0)
    return bool(is_telling.sum() * len(above) > 6)


def _has_decimal_commas(sheet: Sheet, cells: pd.DataFrame, columns: Mapping[int, str]) -> bool:
    doubt = None
    for column, text in cells[list(columns)].select_dtypes(exclude="number").items():
        commas = text[text.str.fullmatch(_DECIMAL_COMMA, na=False)]
        if commas.empty:
            continue
        # Spreadsheets separate with semicolons just where the comma is the decimal mark.
        if sheet.separator == ";" or not commas.str.fullmatch(_THOUSANDS).all():
            return True
        doubt = doubt or InputError(
            f"{_place(sheet.path, commas.index[0], columns[column])}: the comma in "
            f"{commas.iloc[0]!r} may mark decimals or thousands. Write numbers as 1234.5."
        )
    if doubt:
        raise doubt
    return False


def _may_be_thousands(sheet: Sheet, values: np.ndarray) -> bool:
    """A quick look at the first rows, which spares most files a second reading."""
    sizes = np.abs(values[:1000])
    fractions = sizes[np.isfinite(sizes) & (sizes != sizes.round())]
    alike = (fractions > 1) & (fractions < 1000) & (fractions == fractions.round(3))
    return bool(alike.all() and re.search(rb"\.\d{3}", sheet.content))


def _check_points(sheet: Sheet, text: pd.DataFrame, columns: Mapping[int, str]) -> None:
    """Refuses numbers whose every point could mark thousands, where there is a sign that it does.

    One sign is semicolons between the cells. The other is `12.500` in one column with `980`.
    """
    doubt = None
    for column, name in columns.items():
        cells = text[column].dropna()
        points = cells[cells.str.contains(".", regex=False)]
        if points.empty:
            continue
        if not points.str.fullmatch(_THOUSANDS).all():
            return
        padded = points.str.endswith("0").any() and cells.str.fullmatch(r"-?[1-9]\d{0,2}").any()
        if not doubt and (sheet.separator == ";" or padded):
            doubt = InputError(
                f"{_place(sheet.path, points.index[0], name)}: the point in {points.iloc[0]!r} "
                "may mark decimals or thousands. Write 1234 for thousands, or 1.2340 for decimals."
            )
    if doubt:
        raise doubt


def _parse(path: Path, text: pd.Series, column: str, decimal: str, *, raw: bool) -> pd.Series:
    plain = text.str.translate(_SWAPPED_MARKS) if decimal == "," else text
    places, values = pd.factorize(plain)
    numbers = pd.Series(np.append(parse_numbers(values), np.nan)[places], text.index)
    bad = text[numbers.isna() & text.notna() & ~text.str.lower().isin(GAPS)]
    if bad.empty:
        return numbers
    where, cell = _place(path, bad.index[0], column), bad.iloc[0][:40]
    if not raw and (DATE.match(cell) or TIME.match(cell)):
        raise not_a_number(where, repr(cell), is_date=True)
    if not raw and numbers.isna().all() and not cell[0].isdigit():
        raise not_a_number(where, repr(cell), is_date=False)
    if decimal == ",":
        remedy = "This file has decimal commas: write 1234,5, with no units or thousands marks"
    else:
        remedy = "Write 1234.5, with no units or thousands marks, under one row of column names"
    message = f"{where}: {cell!r} is not a number. {remedy}."
    raise InputError(f"{message} {as_category()}" if raw else message)


def not_a_number(where: str, cell: str, *, is_date: bool) -> InputError:
    """The error for a column of features that holds dates or text."""
    if is_date:
        return InputError(
            f"{where}: {cell} is a date or time, not a number. Turn it into one, such as the "
            "days since a start, remove the column, or name it with --id-column or --group-column."
        )
    return InputError(
        f"{where}: {cell} is not a number. Encode or remove the column, or name it with "
        "--label-column, --id-column or --group-column if it is one of those."
    )
