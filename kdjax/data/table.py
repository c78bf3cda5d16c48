"""Text tables with a header."""

from collections.abc import Mapping, Sequence

from kdjax.data.columns import Cells
from kdjax.data.header import check_unnamed_columns, column_names, find_columns
from kdjax.data.numbers import read_numbers
from kdjax.data.sheet import Sheet


class TextTable:
    """A sheet whose first row holds names, as a `Table`."""

    def __init__(self, sheet: Sheet):
        self._sheet = sheet
        self.path, self.header = sheet.path, f"{sheet.path}, line {sheet.first_line}"
        self.names: Mapping[int, str] = column_names(sheet)

    def find(self, wanted: Sequence[str]) -> list[int | None]:
        return find_columns(self.names, wanted, self.header)

    def read(self, numbers: Sequence[int], text: Sequence[int], *, keep_gaps: bool) -> Cells:
        columns = {column: repr(self.names[column]) for column in numbers}
        values, rest = read_numbers(self._sheet, columns, header=True, keep_gaps=keep_gaps)
        check_unnamed_columns(self._sheet, rest)
        # A file saved twice has two indices, and the one beside the names is the original.
        unnamed = rest[list(range(min(self.names)))].dropna(axis="columns", how="all")
        return Cells(values, rest[list(text)], None if unnamed.empty else unnamed.iloc[:, -1])
