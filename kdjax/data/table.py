"""Tables with a header: a column a feature, and perhaps one of labels."""

from collections.abc import Sequence

import pandas as pd

from kdjax.data.classes import clean_labels
from kdjax.data.header import check_unnamed_columns, column_names, find_columns
from kdjax.data.numbers import read_numbers
from kdjax.data.rows import Rows
from kdjax.data.sheet import Sheet
from kdjax.errors import InputError

LABEL_COLUMN = "label"


def read_table(
    sheet: Sheet, *, label_column: str | None = None, features: Sequence[str] | None = None
) -> Rows:
    """Reads the named `features`, or else every column but the labels.

    Without `label_column`, the labels are in the column `label`, if there is one.
    """
    names = column_names(sheet)
    [label] = find_columns(sheet, [label_column or LABEL_COLUMN])
    if label_column and label is None:
        raise InputError(
            f"{sheet.path} has no column {label_column!r}. It has {_some(list(names.values()))}."
        )
    if features is None:
        features = [name for column, name in names.items() if column != label]
    if not features:
        raise InputError(f"{sheet.path} has no column of features.")

    found = zip(find_columns(sheet, features), features, strict=True)
    matched = {column: name for column, name in found if column is not None}
    if missing := sorted(set(features) - set(matched.values())):
        raise InputError(
            f"{sheet.path} lacks columns that the student is trained on: {_some(missing)}."
        )
    columns = {column: repr(names[column]) for column in matched}
    values, text = read_numbers(sheet, columns, header=True)
    check_unnamed_columns(sheet, text)
    labels = clean_labels(sheet.path, text[label]) if label in text else pd.Series(None, text.index)
    return Rows(sheet.path, values, labels, tuple(features))


def _some(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
