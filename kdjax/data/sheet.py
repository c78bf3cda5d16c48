"""Finds the table in a text file: its separator, its first line and its cells."""

import csv
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pandas as pd

from kdjax.errors import InputError

MAX_BYTES = 2**30
MAX_COLUMNS = 100_000
MAX_CELLS = 250_000_000

# In order of preference: a line of semicolons and decimal commas splits evenly on either.
_SEPARATORS = ("\t", ";", ",", "|")
BLANKS = r"\s+"
_HEAD_ROWS = 100
_HEAD_CHARACTERS = 2**23
_NUMERIC = re.compile(r"[-+−]?([.,]?\d[\d.,]*(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)

_Rows = dict[int, list[str]]  # The cells of each line that has any, by line number.


@dataclass(frozen=True)
class Sheet:
    """A delimited file whose layout is known, and whose columns have no meaning yet."""

    path: Path
    content: bytes
    separator: str
    first_line: int
    """The line, from 1, on which the table starts: its header, if it has one."""
    first_row: Sequence[str]
    """The cells of that line, padded to the table's width."""

    def cells(self, *, header: bool, text: Collection[int], decimal: str = ".") -> pd.DataFrame:
        """The rows that are not blank, indexed by line number, with columns by position.

        A column that is not in `text` and holds only numbers is parsed. The rest are strings.
        """
        start = self.first_line + header
        try:
            cells = pd.read_csv(
                io.BytesIO(self.content),
                sep=self.separator,
                decimal=decimal,
                names=range(len(self.first_row)),
                skiprows=start - 1,
                dtype=dict.fromkeys(text, "string"),
                keep_default_na=False,  # `None` and `NA` may be class names.
                na_values=[""],
                skip_blank_lines=False,  # So that the index counts lines.
                skipinitialspace=True,
                low_memory=False,
            )
        except pd.errors.ParserError as error:
            cause = str(error).rpartition("error: ")[2].strip()
            raise InputError(
                f"{self.path}: {cause}. Look there for a stray separator or quotation mark."
            ) from error
        cells.index += start
        for column in cells.select_dtypes(exclude="number"):
            cells[column] = cells[column].astype("string").str.strip().replace("", pd.NA)
        cells = cells.dropna(how="all")
        if cells.empty:
            raise InputError(f"{self.path} has a header but no rows.")
        return cells


def open_sheet(path: str | Path) -> Sheet:
    """Reads a UTF-8 file, gzipped or not, and finds its layout from the first lines."""
    path = Path(path)
    text = read_text(path)
    separator, rows = _split(text[:_HEAD_CHARACTERS])
    if not rows:
        raise InputError(f"{path} holds no table.")
    first_line = _first_line(rows)
    width = max(len(row) for line, row in rows.items() if line >= first_line)
    check_table_size(path, width, text.count("\n"))
    first_row = rows[first_line] + [""] * (width - len(rows[first_line]))
    return Sheet(path, text.encode(), separator, first_line, first_row)


def check_table_size(path: Path, columns: int, rows: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{path} is past the limit of {MAX_COLUMNS:,} columns.")
    if columns * rows > MAX_CELLS:
        raise InputError(f"{path} is past the limit of {MAX_CELLS:,} cells.")


def share_of_numbers(row: Sequence[str]) -> float:
    """How much of a row looks like numbers, not counting its empty cells."""
    filled = [cell for cell in row if cell]
    return sum(bool(_NUMERIC.fullmatch(cell)) for cell in filled) / len(filled)


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, gzipped or not."""
    too_large = InputError(f"{path} is past the limit of {MAX_BYTES / 2**30:g} GiB of text.")
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        if path.stat().st_size > MAX_BYTES:
            raise too_large
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {cause}.") from error
    if len(text) > MAX_BYTES:
        raise too_large
    if "\0" in text:  # pandas would silently end the cell there.
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: a NUL character. Save the file as 'CSV UTF-8'.")
    return text


def _split(head: str) -> tuple[str, _Rows]:
    """The separator that gives the most lines the same number of cells, and those lines."""

    def evenness(rows: _Rows) -> int:
        lines_by_width = Counter(len(row) for row in rows.values() if len(row) > 1)
        return max(lines_by_width.values(), default=0)

    splits = {separator: _rows(head, separator) for separator in _SEPARATORS}
    best = max(splits, key=lambda separator: evenness(splits[separator]))
    blanks = _rows("\n".join(map(str.strip, head.splitlines())), " ")
    # Names and titles hold blanks too, so blanks must do clearly better than a real separator.
    if evenness(blanks) > max(2 * evenness(splits[best]), len(blanks) / 2):
        return BLANKS, blanks
    return best, splits[best]


def _rows(head: str, separator: str) -> _Rows:
    reader = csv.reader(io.StringIO(head), delimiter=separator, skipinitialspace=True)
    rows = ((line, [cell.strip() for cell in row]) for line, row in enumerate(reader, start=1))
    try:
        return dict(islice(((line, row) for line, row in rows if any(row)), _HEAD_ROWS))
    except csv.Error:  # A cell too long for `csv`: a wide line that this separator does not split.
        return {}


def _first_line(rows: _Rows) -> int:
    """Skips titles: text that stands above the numbers and does not span the table."""

    def span(line: int) -> int:
        # The first cell says nothing: titles fill it, and pandas' index leaves it empty.
        return sum(map(bool, rows[line][1:]))

    numbers = next((line for line in rows if share_of_numbers(rows[line]) > 0.5), None)
    above = [line for line in rows if numbers is None or line < numbers]
    header = max(above, key=span, default=None)
    if header is not None and (numbers is None or 2 * span(header) >= span(numbers)):
        return header
    return numbers or min(rows)
