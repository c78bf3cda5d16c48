"""Writes tables that are safe to open in a spreadsheet."""

import re
from pathlib import Path
from typing import BinaryIO

import pandas as pd

_FORMULA = re.compile(r"\s*[-+=@]|[\t\r]")
_NUMBER = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def write_csv(table: pd.DataFrame, destination: Path | BinaryIO) -> None:
    """Writes UTF-8 CSV, with an apostrophe before text that a spreadsheet would run."""
    safe = table.apply(
        lambda column: column if pd.api.types.is_numeric_dtype(column) else column.map(_as_text)
    )
    safe.rename(columns=_as_text).to_csv(destination, index=False, encoding="utf-8")


def _as_text(cell: object) -> object:
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
