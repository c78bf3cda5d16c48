"""Labels in a file of their own, for rows that come as an array."""

import io
from dataclasses import replace
from pathlib import Path

import pandas as pd

from kdjax.data.classes import clean_labels, label_spellings
from kdjax.data.header import column_names, find_columns
from kdjax.data.rows import LABEL_COLUMN, Rows
from kdjax.data.sheet import BLANKS, open_sheet
from kdjax.errors import InputError


def read_text_labels(path: Path, count: int, label_column: str | None = None) -> pd.Series:
    """Reads a label a line, or the label column of a table. A blank line is a row with no label."""
    sheet = open_sheet(path)
    name = label_column or LABEL_COLUMN
    separator = "\t" if sheet.separator == BLANKS else sheet.separator  # Labels may hold blanks.
    try:
        cells = pd.read_csv(
            io.BytesIO(sheet.content),
            sep=separator,
            names=range(len(sheet.first_row)),
            dtype="string",
            na_filter=False,
            skip_blank_lines=False,
        )
    except pd.errors.ParserError as error:
        raise InputError(
            f"{path}: {error}. Look for a stray separator or quotation mark."
        ) from error
    cells = cells.apply(lambda column: column.str.strip())
    cells.index = pd.RangeIndex(1, len(cells) + 1)
    [column] = find_columns(dict(cells.loc[sheet.first_line]), [name], str(path))
    if column is not None:
        cells = cells.loc[sheet.first_line + 1 :]
        if len(column_names(sheet)) > 1 and len(cells) > count:
            cells = cells[(cells != "").any(axis="columns")]
    elif label_column or (cells.iloc[:, 1:] != "").any(axis=None):
        raise InputError(
            f"{path} has no column {name!r}. Name its labels with --label-column, "
            "or write one label a line and nothing else."
        )
    labels = cells[column or 0].replace("", pd.NA)
    if labels.iloc[count:].isna().all():  # Editors leave blank lines at the end.
        labels = labels.iloc[:count]
    return clean_labels(path, labels)


def with_labels(rows: Rows, path: Path, labels: pd.Series) -> Rows:
    """`rows`, with the labels that were read from `path`."""
    if len(labels) != len(rows.values):
        raise InputError(
            f"{path} has {len(labels):,} labels, but {rows.path} has {len(rows.values):,} rows. "
            f"It needs one for each, in order. A header must be {LABEL_COLUMN!r} or be named "
            "with --label-column."
        )
    in_place = labels.set_axis(rows.labels.index)
    return replace(rows, labels=in_place, outside_spellings=label_spellings(path, labels))
