"""A teacher's saved predictions: a header of class names, then a row of probabilities a row."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from kdjax.data.classes import Spellings
from kdjax.data.header import check_unnamed_columns, column_names
from kdjax.data.numbers import read_numbers
from kdjax.data.rows import Rows
from kdjax.data.sheet import open_sheet
from kdjax.errors import InputError


@dataclass(frozen=True)
class Predictions:
    """A teacher's file. Whether its numbers are probabilities is for `Teacher` to judge."""

    path: Path
    probs: np.ndarray
    names: tuple[str, ...]
    header_line: int
    lines: pd.Index
    """The line on which each row stands."""

    @property
    def spellings(self) -> Spellings:
        return dict.fromkeys(self.names, f"{self.path}, line {self.header_line}")


def read_predictions(path: str | Path, data: Rows) -> Predictions:
    """Reads a teacher's answers for the rows of `data`, which it must have in the same order."""
    sheet = open_sheet(path)
    names = column_names(sheet)
    if not names:
        raise InputError(f"{path}, line {sheet.first_line}: the header names no class.")
    columns = {column: repr(name) for column, name in names.items()}
    probs, text = read_numbers(sheet, columns, header=True)
    check_unnamed_columns(sheet, text)

    if len(probs) != len(data.values):
        remedy = "A teacher's file needs a row for each row of the data, in the same order."
        if all(re.match(r"\d", name) for name in names.values()):
            remedy += f" Line {sheet.first_line} was read as its header of class names."
        raise InputError(
            f"{path} has {len(probs):,} rows, but {data.path} has {len(data.values):,}. {remedy}"
        )
    return Predictions(sheet.path, probs, tuple(names.values()), sheet.first_line, text.index)
