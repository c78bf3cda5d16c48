"""Column names: whether a sheet has them, and which column a name means."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import pandas as pd

from kdjax.data.sheet import Sheet, share_of_numbers
from kdjax.errors import InputError

# What pandas calls its index, or an empty column, once the file has been read and saved again.
_UNNAMED = re.compile(r"(Unnamed: [\d.]+)?")


def fold(name: str) -> str:
    """A name without the differences that people do not mean: letter case and spacing."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def is_unnamed(name: str) -> bool:
    return bool(_UNNAMED.fullmatch(name))


def has_header(sheet: Sheet, expected: Collection[str]) -> bool:
    """Whether the first row holds names. Numbers pass if they are `expected`, or count from 0."""
    cells = [cell for cell in sheet.first_row if cell]
    return (
        share_of_numbers(cells) < 0.5
        or cells == [str(number) for number in range(len(cells))]
        or not {fold(name) for name in expected}.isdisjoint(map(fold, cells))
    )


def column_names(sheet: Sheet) -> dict[int, str]:
    """The name of each column that has one, by position."""
    return {
        column: unicodedata.normalize("NFC", name)
        for column, name in enumerate(sheet.first_row)
        if not is_unnamed(name)
    }


def find_columns(names: Mapping[int, str], wanted: Sequence[str], header: str) -> list[int | None]:
    """The position of each name, or None. An exact match beats one in another case or spacing."""
    alike = defaultdict(list)
    for column, name in names.items():
        alike[fold(name)].append(column)

    def find(name: str) -> int | None:
        near = alike[fold(name)]
        found = [column for column in near if names[column] == name] or near
        if len(found) > 1:
            raise InputError(
                f"{header}: columns {found[0] + 1} and "
                f"{found[1] + 1} are both named {name!r}. Keep one row of distinct column names."
            )
        return found[0] if found else None

    return [find(name) for name in wanted]


def check_unnamed_columns(sheet: Sheet, text: pd.DataFrame) -> None:
    """Refuses values under no name. Only an index, left of the named columns, may have none."""
    names = column_names(sheet)
    for column in text:
        line = text[column].first_valid_index()
        if line is not None and column not in names and column > min(names):
            raise InputError(
                f"{sheet.path}, line {line}: column {column + 1} has a value, but no name on line "
                f"{sheet.first_line}. Name the column, or look for a stray separator."
            )
