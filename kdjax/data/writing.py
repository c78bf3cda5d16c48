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
        lambda column: column if pd.api.types.is_numeric_dtype(column) else column.map(escaped)
    )
    safe.rename(columns=escaped).to_csv(destination, index=False, encoding="utf-8")


def escaped(cell: object) -> object:
    """A cell as `write_csv` writes it."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def unescaped(text: str) -> str:
    """
    >>> unescaped(escaped("=1+1")), unescaped("'tis")
    ('=1+1', "'tis")
    """
    return text[1:] if escaped(text[1:]) == text else text
