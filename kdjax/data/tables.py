"""Tables with named columns, as text or Parquet, and what each column is for."""

import datetime
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from kdjax.data.datafile import (
    DataFile,
    as_text,
    check_size,
    check_values,
    clean_labels,
    import_extra,
    place,
    row_numbers,
    unit,
)
from kdjax.data.numbers import Cells, Raw, check_summary_rows, not_a_number, read_numbers
from kdjax.data.sheet import Sheet, check_table_size, is_unnamed
from kdjax.errors import InputError
from kdjax.problem.cells import Where, as_numbers, tidy
from kdjax.problem.classes import fold, some
from kdjax.problem.columns import Category, Column, Date, Number, fit_column

LABEL_COLUMN = "label"

_WHOLE = re.compile(r"-?(0|[1-9]\d{0,14})(\.0)?")


class RawTable(NamedTuple):
    """Lets a table's features be categories, dates and missing values too.

    Attributes:
        categories: The features that are categories, whatever they look like.
        trained: For more rows of a table that was trained on, what its columns hold. Any feature
            that is not among them holds numbers.
    """

    categories: Sequence[str] = ()
    trained: Mapping[str, Column] | None = None


class Table(ABC):
    """A file of named columns.

    Attributes:
        header: Where the names stand, for messages.
        names: The name of each column by position. The index that pandas saves is not among them.
    """

    def __init__(self, path: Path, header: str, names: Sequence[str]):
        self.path, self.header = path, header
        self.names = {
            column: unicodedata.normalize("NFC", name)
            for column, name in enumerate(names)
            if not is_unnamed(name)
        }
        self._findable = dict(self.names)

    @abstractmethod
    def read(
        self,
        numbers: Sequence[int],
        text: Sequence[int],
        *,
        keep_gaps: bool,
        raw: Raw | None = None,
    ) -> tuple[Cells, pd.Series | None]:
        """Some columns as numbers and others as text, and the saved index if there is one.

        With `raw`, those of `numbers` that hold something else are returned with the text.
        """

    def find(self, wanted: Sequence[str]) -> list[int | None]:
        return find_columns(self._findable, wanted, self.header)

    def require(self, name: str | None, argument: str) -> int | None:
        """The position of the column that an argument names, if it was given."""
        if name is None:
            return None
        [column] = self.find([name])
        if column is None:
            raise InputError(
                f"{self.path} has no column {name!r}. It has {some(list(self.names.values()))}. "
                f"Add the column, or correct {argument}."
            )
        return column


class TextTable(Table):
    def __init__(self, sheet: Sheet):
        super().__init__(sheet.path, f"{sheet.path}, line {sheet.first_line}", sheet.first_row)
        self._sheet = sheet

    def read(
        self,
        numbers: Sequence[int],
        text: Sequence[int],
        *,
        keep_gaps: bool,
        raw: Raw | None = None,
    ) -> tuple[Cells, pd.Series | None]:
        columns = {column: repr(self.names[column]) for column in numbers}
        cells = read_numbers(self._sheet, columns, header=True, keep_gaps=keep_gaps, raw=raw)
        # A file saved twice has two indices, and the one beside the names is the original.
        unnamed = cells.text[list(range(min(self.names)))].dropna(axis="columns", how="all")
        return cells, None if unnamed.empty else unnamed.iloc[:, -1]


class ParquetTable(Table):
    """Its index is no feature, but may be asked for by name."""

    def __init__(self, path: Path):
        frame = _read_parquet(path)
        super().__init__(path, str(path), [str(name).strip() for name in frame.columns])
        for column, name in enumerate(frame.index.names, start=frame.shape[1]):
            if name is not None and name not in frame:
                self._findable[column] = str(name)
        self._has_index = not frame.index.equals(pd.RangeIndex(len(frame)))
        columns = [frame.reset_index(drop=True), frame.index.to_frame(index=False)]
        self._frame = pd.concat(columns, axis="columns", ignore_index=True)
        self._frame.index = row_numbers(len(frame))

    def read(
        self,
        numbers: Sequence[int],
        text: Sequence[int],
        *,
        keep_gaps: bool,
        raw: Raw | None = None,
    ) -> tuple[Cells, pd.Series | None]:
        check_summary_rows(self.path, self._frame, numbers)
        typed = {c: self._frame[c] for c in numbers if raw and (c in raw.text or self._other(c))}
        numbers, keep_gaps = [c for c in numbers if c not in typed], keep_gaps or bool(raw)
        values = np.column_stack([np.empty((len(self._frame), 0)), *map(self._numbers, numbers)])
        check_values(values, lambda at: self._place(at[0], numbers[at[1]]), keep_gaps=keep_gaps)
        strings = {column: as_text(self._frame[column]) for column in text} | typed
        index = as_text(self._frame.iloc[:, -1]) if self._has_index else None
        return Cells(values, pd.DataFrame(strings, self._frame.index)), index

    def _place(self, row: int, column: int) -> str:
        return f"{self.path}, row {row}, column {self._findable[column]!r}"

    def _other(self, column: int) -> tuple[int, object] | None:
        """The first row that holds something other than a number, and what it holds."""
        if pd.api.types.is_numeric_dtype(cells := self._frame[column]):
            return None
        filled = cells.dropna().items()
        return next(((r, v) for r, v in filled if not isinstance(v, int | float | Decimal)), None)

    def _numbers(self, column: int) -> np.ndarray:
        if other := self._other(column):
            row, value = other
            is_date = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
            raise not_a_number(self._place(row, column), f"{value!r:.40}", is_date=is_date)
        cells = self._frame[column]
        cells = cells if pd.api.types.is_numeric_dtype(cells) else cells.astype(object)
        return cells.to_numpy(np.float64, na_value=np.nan)


def _read_parquet(path: Path) -> pd.DataFrame:
    arrow = import_extra("pyarrow", "parquet", path)
    parquet = import_extra("pyarrow.parquet", "parquet", path)
    try:
        with path.open("rb") as stream, parquet.ParquetFile(stream) as file:
            about = file.metadata
            check_table_size(path, about.num_columns, about.num_rows)
            groups = map(about.row_group, range(about.num_row_groups))
            check_size(path, sum(group.total_byte_size for group in groups))
            frame = file.read(use_pandas_metadata=True).to_pandas()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except arrow.ArrowException as error:
        raise InputError(f"{path} is damaged, or is not Parquet: {error}") from error
    if frame.empty:
        raise InputError(f"{path} has no rows.")
    return frame


def from_table(
    table: Table,
    features: Sequence[str] | None,
    *,
    label_column: str | None,
    id_column: str | None,
    group_column: str | None,
    keep_gaps: bool,
    ignored: Sequence[str] = (),
    raw: RawTable | None = None,
) -> DataFile:
    """Reads the named `features`, or else all but the labels, ids, groups and `ignored`."""
    path, label = table.path, table.require(label_column, "--label-column")
    if label is None:
        [label] = table.find([LABEL_COLUMN])
    id_ = table.require(id_column, "--id-column")
    group = table.require(group_column, "--group-column")
    others = [column for column in dict.fromkeys((label, id_, group)) if column is not None]
    if features is None:
        left_out = [*others, *(table.require(name, "--ignore-column") for name in ignored)]
        features = [name for column, name in table.names.items() if column not in left_out]
    if not features:
        raise InputError(f"{path} has no column of features.")

    found = zip(table.find(features), features, strict=True)
    matched = {column: name for column, name in found if column is not None}
    if missing := sorted(set(features) - set(matched.values())):
        raise InputError(f"{path} lacks columns that the student is trained on: {some(missing)}.")
    if id_ in matched:
        raise InputError(f"The student reads {matched[id_]!r} as a feature, so it is no id.")
    others = [column for column in others if column not in matched]
    reading = raw and Raw(_text_columns(table, matched, raw), is_sample=raw.trained is not None)
    cells, index = table.read(list(matched), others, keep_gaps=keep_gaps, raw=reading)
    values, text, columns = cells.numbers, cells.text, None
    if raw and reading:
        values, columns = _with_text(path, cells, matched, reading.text, raw.trained)
    return DataFile(
        path,
        values,
        clean_labels(path, text[label]) if label in others else pd.Series(None, text.index),
        tuple(features),
        ids=None if id_ is None else unique_ids(path, text[id_].rename(id_column)),
        groups=None if group is None else _filled(path, text[group], "group"),
        index=index,
        columns=columns,
    )


def _text_columns(table: Table, features: Mapping[int, str], raw: RawTable) -> list[int]:
    """The features that are no numbers, however they look."""
    if raw.trained is not None:
        known = {name for name, column in raw.trained.items() if not isinstance(column, Number)}
        return [column for column, name in features.items() if name in known]
    named = {table.require(name, "--category-column"): name for name in raw.categories}
    if unused := [name for column, name in named.items() if column not in features]:
        raise InputError(f"--category-column names {unused[0]!r}, which is no feature.")
    return [column for column in features if column in named]


def _with_text(
    path: Path,
    cells: Cells,
    features: Mapping[int, str],
    declared: Collection[int],
    trained: Mapping[str, Column] | None,
) -> tuple[np.ndarray | pd.DataFrame, dict[str, Column]]:
    """All features, and what each holds that is text. Only here can an error name its line."""
    text, columns = cells.text, {}
    if features.keys().isdisjoint(text):
        return cells.numbers, {}
    values = dict(zip([at for at in features if at not in text], cells.numbers.T, strict=True))
    for at in sorted(features.keys() - values.keys()):
        name, where = features[at], _places(path, text.index, features[at])
        column = None if trained is None else trained.get(name, Number(name, 0, True))
        values[at] = _as_given(text[at], has_codes=_has_codes(column, text[at], at in declared))
        values[at] = values[at].rename(name)
        if column is None and at in declared:
            values[at] = values[at].astype("category")
        columns[name] = column or fit_column(name, values[at], where)
        columns[name].read(values[at], where)
        is_lined = unit(text.index) == "line"
        if is_lined and (broken := text[at].str.contains("\n", na=False, regex=False)).any():
            raise InputError(
                f"{where(broken.argmax())}: the value runs over a line break. Look for a "
                "quotation mark that is not closed."
            )
    return pd.DataFrame({name: values[at] for at, name in features.items()}), columns


def _places(path: Path, places: pd.Index, column: str) -> Where:
    return lambda row: f"{place(path, places, row)}, column {column!r}"


def _has_codes(trained: Column | None, cells: pd.Series, is_declared: bool) -> bool:
    """Whether the cells are categories that are all whole numbers, and were so in training."""
    if cells.dtype != pd.StringDtype() or not is_declared or isinstance(trained, Date):
        return False
    known = filter(None, trained.codes) if isinstance(trained, Category) else ()
    filled = [*known, *filter(tidy, cells.dropna().unique())]
    return bool(filled) and all(map(_WHOLE.fullmatch, filled))


def _as_given(cells: pd.Series, *, has_codes: bool) -> pd.Series:
    """As `pandas.read_csv` would hand them to a teacher: NaN for no text, and codes as numbers."""
    cells = cells.reset_index(drop=True)
    if cells.dtype != pd.StringDtype():
        return cells
    return pd.Series(
        as_numbers(cells, str) if has_codes else cells.to_numpy(object, na_value=np.nan)
    )


def column_key(name: str) -> str:
    """What columns are matched by. `numpy.savetxt` writes `# ` before the first name."""
    return fold(name.removeprefix("# "))


def find_columns(names: Mapping[int, str], wanted: Sequence[str], header: str) -> list[int | None]:
    """The position of each name, or None. An exact match beats one in another case or spacing."""
    alike = defaultdict(list)
    for column, name in names.items():
        alike[column_key(name)].append(column)

    def find(name: str) -> int | None:
        near = alike[column_key(name)]
        found = [column for column in near if names[column] == name] or near
        if len(found) > 1:
            raise InputError(
                f"{header}: columns {found[0] + 1} and {found[1] + 1} are both named {name!r}. "
                "Keep one row of distinct column names."
            )
        return found[0] if found else None

    return [find(name) for name in wanted]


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
