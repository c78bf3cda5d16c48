"""Chooses the reader for a data file, by its name."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from kdjax.data import tfds
from kdjax.data.arrays import array_labels, array_rows
from kdjax.data.columns import Table, table_rows
from kdjax.data.header import has_header
from kdjax.data.idx import read_idx
from kdjax.data.images import read_images
from kdjax.data.labels import read_text_labels, with_labels
from kdjax.data.npy import map_npy, read_npy, read_npz
from kdjax.data.parquet import ParquetTable
from kdjax.data.rows import LABEL_COLUMN, Reading, Rows
from kdjax.data.sheet import Sheet, open_sheet
from kdjax.data.table import TextTable
from kdjax.data.ts import read_ts
from kdjax.data.ucr import read_series
from kdjax.errors import InputError

Shape = Sequence[int | None]

_FORMS = {
    "parquet": r"\.(parquet|pq)$",
    "npy": r"\.npy$",
    "npz": r"\.npz$",
    "ts": r"\.ts(\.gz)?$",
    "idx": r"(\.idx\d?|idx\d-\w+|-ubyte)(\.gz)?$",
}
_UCR_SUFFIXES = (".tsv", ".txt")


def form_of(path: Path) -> str:
    """
    >>> [form_of(Path(name)) for name in ("X.NPY", "t10k-images.idx3-ubyte", "tfds:mnist", "a.dat")]
    ['npy', 'idx', 'tfds', 'text']
    """
    if str(path).startswith(tfds.PREFIX):
        return "tfds"
    named = (form for form, pattern in _FORMS.items() if re.search(pattern, path.name, re.I))
    return next(named, "images" if path.is_dir() else "text")


def open_table(path: Path) -> Table:
    """A file that is known to have a header."""
    return ParquetTable(path) if form_of(path) == "parquet" else TextTable(open_sheet(path))


def read_rows(path: str | Path, *, labels: Path | None = None, **reading: Any) -> Rows:
    """Reads a data file of any form, as the fields of `Reading` say, and its file of `labels`."""
    return _read(Path(path), labels, Reading(**reading), None, None)


def read_rows_like(
    path: str | Path,
    feature_names: Sequence[str] | None,
    shape: Shape,
    *,
    labels: Path | None = None,
    **reading: Any,
) -> Rows:
    """Reads more rows for a student, labelled or not, matching by name features that have one."""
    rows = _read(Path(path), labels, Reading(**reading), feature_names, shape)
    if feature_names is not None and rows.feature_names is not None:
        return rows
    rows, have, want = replace(rows, feature_names=None), rows.shape, tuple(shape)
    if None in (*have, *want):
        if have[1:] == want[1:]:
            return rows
    elif _reshapes(have, want):
        return replace(rows, values=np.reshape(rows.values, (-1, *_sizes(want))))
    elif len(have) == 1:
        size = math.prod(_sizes(want))
        raise InputError(f"{path} has {have[0]} columns of features, but the student takes {size}.")
    raise InputError(f"{path} has rows of shape {have}, but the student takes {want}.")


def _sizes(shape: Shape) -> list[int]:
    return cast(list[int], list(shape))


def _reshapes(have: Shape, want: Shape) -> bool:
    """Whether the rows are the student's flattened, or differ only by axes of size one."""
    squeezed, wanted = ([size for size in _sizes(shape) if size > 1] for shape in (have, want))
    return squeezed in (wanted, [math.prod(wanted)])


def _read(
    path: Path,
    labels: Path | None,
    reading: Reading,
    features: Sequence[str] | None,
    shape: Shape | None,
) -> Rows:
    form = form_of(path)
    if labels is not None and form not in ("npy", "npz", "idx"):
        raise InputError(f"A file of labels is for .npy, .npz and IDX data. {path} holds its own.")
    if reading.image_size and form != "images":
        raise InputError(f"--image-size is for a folder of images, and {path} is none.")
    match form:
        case "text":
            rows = _read_sheet(open_sheet(path), reading, features, shape)
        case "parquet":
            rows = table_rows(ParquetTable(path), reading, features)
        case "ts":
            rows = read_ts(path, keep_gaps=reading.keep_gaps)
        case "images":
            rows = read_images(path, reading, _image_shape(path, shape))
        case _:
            rows = array_rows(path, *_read_arrays(path, form), keep_gaps=reading.keep_gaps)
    if labels is not None:
        rows = _add_labels(rows, labels, reading)
    if reading.keep_gaps:
        _check_fillable(rows)
    unmet = {
        "--label-column": reading.label_column and not (rows.feature_names or labels),
        "--id-column": reading.id_column and rows.ids is None,
        "--group-column": reading.group_column and rows.groups is None,
    }
    if flag := next(filter(unmet.get, unmet), None):
        raise InputError(f"{flag} needs a table with a header, and {path} is none.")
    return rows


def _check_fillable(rows: Rows) -> None:
    for row, steps in enumerate(rows.values):
        if np.isnan(steps).all(axis=0).any():
            raise InputError(
                f"{rows.place(row)}: a series or channel has no value to fill its gaps from. "
                "Give it one, or remove the row."
            )


def _read_arrays(path: Path, form: str) -> tuple[np.ndarray, np.ndarray | None]:
    if form == "npz":
        return read_npz(path)
    if form == "npy":
        return map_npy(path), None
    if form == "idx":
        x = read_idx(path)
        return x[..., np.newaxis] if x.ndim == 3 else x, None  # Grey images.
    name, _, split = path.as_posix().removeprefix(tfds.PREFIX).partition(":")
    x, y, names = tfds.read_tfds(name, split or "train")
    return x, np.array([*names, ""])[y]


def _add_labels(rows: Rows, path: Path, reading: Reading) -> Rows:
    if rows.labels.notna().any():
        raise InputError(f"{rows.path} has labels of its own, so it takes none from {path}.")
    match form_of(path):
        case "npy":
            labels = array_labels(path, read_npy(path))
        case "idx":
            labels = array_labels(path, read_idx(path))
        case "text":
            labels = read_text_labels(path, len(rows.values), reading.label_column)
        case _:
            raise InputError(f"{path} is no file of labels. Save them as text, .npy or IDX.")
    return with_labels(rows, path, labels)


def _image_shape(path: Path, shape: Shape | None) -> list[int] | None:
    if shape is None:
        return None
    if None in shape or len(shape) < 2 or tuple(shape[2:]) not in ((), (1,), (3,)):
        raise InputError(f"{path} is a folder, but the student takes rows of shape {tuple(shape)}.")
    return [*_sizes(shape), 1][:3]


def _read_sheet(
    sheet: Sheet, reading: Reading, features: Sequence[str] | None, shape: Shape | None
) -> Rows:
    """A table with a header, or a UCR file."""
    named = [reading.label_column or LABEL_COLUMN, reading.id_column, *(features or ())]
    if has_header(sheet, list(filter(None, named))):
        return table_rows(TextTable(sheet), reading, features)
    size = None if shape is None or None in shape else math.prod(_sizes(shape))
    # Elsewhere, a file with no header may as well have its labels last, or have none.
    is_ucr = sheet.path.name.lower().removesuffix(".gz").endswith(_UCR_SUFFIXES)
    if features or reading.label_column or not (is_ucr or len(sheet.first_row) == size):
        raise InputError(
            f"{sheet.path}, line {sheet.first_line}: numbers stand where the column names should. "
            "Add a header that names every column."
        )
    return read_series(sheet, length=size, keep_gaps=reading.keep_gaps)
