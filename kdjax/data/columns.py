"""What each column of a table is for, whether the table is text or Parquet."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from kdjax.data.classes import clean_labels
from kdjax.data.places import place, some, unit
from kdjax.data.rows import LABEL_COLUMN, Reading, Rows
from kdjax.errors import InputError


class Cells(NamedTuple):
    """A table's contents. The text and the saved index are indexed by each row's place."""

    numbers: np.ndarray
    text: pd.DataFrame
    saved_index: pd.Series | None


class Table(Protocol):
    """A file of named columns."""

    path: Path
    header: str
    """Where the names stand, for messages."""
    names: Mapping[int, str]
    """The name of each column, by position, but for the index that pandas saves."""

    def find(self, wanted: Sequence[str]) -> list[int | None]:
        """The position of each name, or None."""

    def read(self, numbers: Sequence[int], text: Sequence[int], *, keep_gaps: bool) -> Cells:
        """Reads some columns as numbers, and others as text."""


def table_rows(table: Table, reading: Reading, features: Sequence[str] | None = None) -> Rows:
    """Reads the named `features`, or else every column but the labels, ids and groups."""
    label = require(table, reading.label_column, "--label-column")
    if label is None:
        [label] = table.find([LABEL_COLUMN])
    id_ = require(table, reading.id_column, "--id-column")
    group = require(table, reading.group_column, "--group-column")
    others = [column for column in dict.fromkeys((label, id_, group)) if column is not None]
    if features is None:
        features = [name for column, name in table.names.items() if column not in others]
    if not features:
        raise InputError(f"{table.path} has no column of features.")

    found = zip(table.find(features), features, strict=True)
    matched = {column: name for column, name in found if column is not None}
    if missing := sorted(set(features) - set(matched.values())):
        raise InputError(
            f"{table.path} lacks columns that the student is trained on: {some(missing)}."
        )
    if id_ in matched:
        raise InputError(f"The student reads {matched[id_]!r} as a feature, so it is no id.")
    others = [column for column in others if column not in matched]
    values, text, index = table.read(list(matched), others, keep_gaps=reading.keep_gaps)
    return Rows(
        table.path,
        values,
        clean_labels(table.path, text[label]) if label in text else pd.Series(None, text.index),
        tuple(features),
        ids=None if id_ is None else unique_ids(table.path, text[id_].rename(reading.id_column)),
        groups=None if group is None else _filled(table.path, text[group], "group"),
        index=index,
    )


def require(table: Table, name: str | None, flag: str) -> int | None:
    """The position of the column that a flag names, if it was given."""
    if name is None:
        return None
    [column] = table.find([name])
    if column is None:
        raise InputError(
            f"{table.path} has no column {name!r}. It has {some(list(table.names.values()))}. "
            f"Add the column, or correct {flag}."
        )
    return column


def unique_ids(path: Path, ids: pd.Series) -> pd.Series:
    repeats = _filled(path, ids, "id").duplicated()
    if repeats.any():
        row = repeats.argmax()
        raise InputError(
            f"{place(path, ids.index, row)}: the id {ids.iloc[row]!r} is also that of "
            f"{unit(ids.index)} {(ids == ids.iloc[row]).idxmax()}. Give each row its own id. "
            "For rows that belong together, use --group-column."
        )
    return ids


def _filled(path: Path, cells: pd.Series, what: str) -> pd.Series:
    if cells.hasnans:
        where = place(path, cells.index, cells.isna().argmax())
        raise InputError(f"{where}: the {what} is empty. Give every row one.")
    return cells
