"""Parquet tables."""

import unicodedata
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd

from kdjax.data import sheet
from kdjax.data.arrays import as_text, check_size, check_values, import_extra
from kdjax.data.columns import Cells
from kdjax.data.header import find_columns, is_unnamed
from kdjax.data.places import place, row_numbers
from kdjax.errors import InputError


class ParquetTable:
    """A Parquet file, as a `Table`. An index is no feature, but its name may be asked for."""

    def __init__(self, path: Path):
        self.path, self.header = path, str(path)
        frame = _read_frame(path)
        names = [unicodedata.normalize("NFC", str(name).strip()) for name in frame.columns]
        self.names: Mapping[int, str] = {
            column: name for column, name in enumerate(names) if not is_unnamed(name)
        }
        levels = frame.index.to_frame(index=False)
        self._findable = {
            len(names) + level: str(name)
            for level, name in enumerate(frame.index.names)
            if name is not None and name not in frame
        } | dict(self.names)
        self._has_index = not frame.index.equals(pd.RangeIndex(len(frame)))
        columns = [frame.reset_index(drop=True), levels]
        self._frame = pd.concat(columns, axis="columns", ignore_index=True)
        self._frame.index = row_numbers(len(frame))

    def find(self, wanted: Sequence[str]) -> list[int | None]:
        return find_columns(self._findable, wanted, self.header)

    def read(self, numbers: Sequence[int], text: Sequence[int], *, keep_gaps: bool) -> Cells:
        places = self._frame.index
        values = np.column_stack([self._numbers(column) for column in numbers])
        check_values(
            values,
            lambda at: f"{place(self.path, places, at[0])}, column {self._name(numbers[at[1]])}",
            keep_gaps=keep_gaps,
        )
        cells = pd.DataFrame({column: as_text(self._frame[column]) for column in text}, places)
        return Cells(values, cells, as_text(self._frame.iloc[:, -1]) if self._has_index else None)

    def _name(self, column: int) -> str:
        return repr(self._findable[column])

    def _numbers(self, column: int) -> np.ndarray:
        cells = self._frame[column]
        if not pd.api.types.is_numeric_dtype(cells):
            for row, value in cells.dropna().items():
                if not isinstance(value, int | float | Decimal):
                    raise InputError(
                        f"{self.path}, row {row}, column {self._name(column)}: {value!r:.40} is "
                        "not a number. Encode or remove the column, or name it with "
                        "--label-column, --id-column or --group-column."
                    )
            cells = cells.astype(object)
        return cells.to_numpy(np.float64, na_value=np.nan)


def _read_frame(path: Path) -> pd.DataFrame:
    arrow = import_extra("pyarrow", "parquet", path)
    parquet = import_extra("pyarrow.parquet", "parquet", path)
    try:
        with path.open("rb") as stream, parquet.ParquetFile(stream) as file:
            about = file.metadata
            sheet.check_table_size(path, about.num_columns, about.num_rows)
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
