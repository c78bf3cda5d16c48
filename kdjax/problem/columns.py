"""A raw table's columns, fitted on its training rows, and how each is read into numbers."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from kdjax.errors import InputError, warn
from kdjax.problem import cells as reading
from kdjax.problem.cells import Where
from kdjax.problem.classes import fold, some
from kdjax.problem.rows import RawRows, by_name, feature_names

MOST_CATEGORIES = 256
UNSEEN = -1

_DAY = 86_400.0
_PERIODS = (_DAY, 7 * _DAY, 365.2425 * _DAY)
_TRIAL_TEXT = "a category that was never seen"


class Number(NamedTuple):
    """Read as its distance from `origin`. It has `gaps` if a training row misses a value."""

    name: str
    origin: float
    gaps: bool

    @property
    def width(self) -> int:
        return 1

    def read(self, cells: pd.Series, where: Where) -> np.ndarray:
        return reading.as_numbers(cells, where)[:, None] - self.origin


class Date(NamedTuple):
    """Read as its seconds from `origin`, and then their sines and cosines over some `periods`."""

    name: str
    origin: float
    gaps: bool
    periods: tuple[float, ...]
    format: str | None

    @property
    def width(self) -> int:
        return 1 + 2 * len(self.periods)

    def read(self, cells: pd.Series, where: Where) -> np.ndarray:
        seconds = reading.as_seconds(cells, where, self.format)[:, None]
        angles = np.fmod(seconds, self.periods) * (2 * np.pi / np.array(self.periods))
        return np.hstack([seconds - self.origin, np.sin(angles), np.cos(angles)])


class Category(NamedTuple):
    """Read as a code. `codes` has one for each spelling, and under "" that of a missing value."""

    name: str
    codes: Mapping[str, int]

    @property
    def size(self) -> int:
        return max(self.codes.values()) + 1

    def read(self, cells: pd.Series, where: Where) -> np.ndarray:
        places, text = reading.distinct(cells)
        tidied = [reading.tidy(value) for value in text]
        codes = [self.codes.get(value, UNSEEN) for value in tidied]
        if UNSEEN in codes[:-1]:
            alike = {fold(value): code for value, code in reversed(list(self.codes.items()))}
            codes = [self.codes.get(v, alike.get(fold(v), UNSEEN)) for v in tidied]
        return np.array(codes)[places, None]


Column = Number | Date | Category
_KINDS: dict[str, type[Column]] = {"number": Number, "date": Date, "category": Category}


def fit_column(name: str, cells: pd.Series, where: Where) -> Column:
    """Decides what a column holds, and refuses a cell that does not fit."""
    kind = reading.kind_of(cells)
    if kind == "category":
        reading.check_categories(cells, where)
        return Category(name, _codes(cells))
    if kind == "number":
        values = reading.as_numbers(cells, where)
        return Number(name, _median(values), bool(np.isnan(values).any()))
    format = reading.date_format(cells, where)
    seconds = reading.as_seconds(cells, where, format)
    known = seconds[~np.isnan(seconds)]
    # A cycle says something of its own only where the dates go through it.
    periods = [p for p in _PERIODS if len(known) and np.ptp(known) > p and np.ptp(known % p) > 0]
    return Date(name, _median(known), len(known) < len(seconds), tuple(periods), format)


def _median(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(np.median(known)) if len(known) else 0.0


def _codes(cells: pd.Series) -> dict[str, int]:
    """The commonest category is 0. The rarest share the last code, if there are too many."""
    places, text = reading.distinct(cells)
    counts = Counter[str]()
    for value, count in zip(text, np.bincount(places, minlength=len(text)), strict=True):
        counts[reading.tidy(value)] += int(count)
    ranked = sorted(+counts, key=lambda value: (-counts[value], value))
    codes = {value: min(rank, MOST_CATEGORIES - 1) for rank, value in enumerate(ranked)}
    # An export tidies nothing, so it needs the spellings too.
    return codes | {value: codes[reading.tidy(value)] for value in text[:-1]}


def is_raw(x: RawRows, *, gaps: bool) -> bool:
    """Whether it is a table of more than numbers. `gaps` says if a missing value counts."""
    if not isinstance(x, pd.DataFrame):
        return False
    numeric = all(map(pd.api.types.is_numeric_dtype, x.dtypes))
    return not numeric or (gaps and bool(x.isna().any(axis=None)))


class Table(NamedTuple):
    """Reads a raw table as float32: the features of its numbers and dates, and then its codes."""

    columns: tuple[Column, ...]

    @classmethod
    def fit(cls, x: pd.DataFrame, index: np.ndarray) -> Self:
        """From the rows `index`."""
        rows, names = x.iloc[index], feature_names(x) or ()
        columns = [
            fit_column(name, rows.iloc[:, at], _where("x", name, index))
            for at, name in enumerate(names)
        ]
        for at, column in enumerate(columns):
            if isinstance(column, Number) and reading.numbers_the_rows(
                column.name, rows.iloc[:, at]
            ):
                warn(
                    f"The column {column.name!r} is a feature, but looks like ids. If it is, "
                    "leave it out with .drop()."
                )
        return cls(tuple(columns))

    @property
    def numbers(self) -> list[Number | Date]:
        return [column for column in self.columns if not isinstance(column, Category)]

    @property
    def categories(self) -> list[Category]:
        return [column for column in self.columns if isinstance(column, Category)]

    @property
    def number_width(self) -> int:
        return sum(column.width for column in self.numbers)

    @property
    def gaps(self) -> tuple[int, ...]:
        """The first feature of each number or date that some training row misses."""
        starts = np.cumsum([0, *(column.width for column in self.numbers)]).tolist()
        return tuple(at for at, column in zip(starts, self.numbers, strict=False) if column.gaps)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(column.size for column in self.categories)

    def read(self, x: RawRows, name: str = "x", index: np.ndarray | None = None) -> np.ndarray:
        """The rows `index` of `x`, by default all. It warns of what training never showed."""
        frame = self._frame(x, name)
        frame = frame if index is None else frame.iloc[index]
        features, unseen, missing = [], {}, {}
        for column in (*self.numbers, *self.categories):
            cells = frame[column.name]
            values = column.read(cells, _where(name, column.name, index))
            features.append(values)
            if isinstance(column, Category):
                unseen[column.name] = cells[values[:, 0] == UNSEEN]
            elif not column.gaps:
                missing[column.name] = cells[np.isnan(values[:, 0])]
        _warn(name, unseen, "unseen categories", "an average of the categories that it knows")
        _warn(name, missing, "missing values where training had none", "the column's median")
        return np.hstack(features, dtype=np.float32)

    def _frame(self, x: RawRows, name: str) -> pd.DataFrame:
        names = tuple(column.name for column in self.columns)
        if not isinstance(x, pd.DataFrame):
            try:
                records = isinstance(x, list) and isinstance(x[0], Mapping)
                x = pd.DataFrame(x, columns=None if records else names)
            except ValueError:
                raise InputError(
                    f"{name} must be a DataFrame with the columns {some(names)}."
                ) from None
        return pd.DataFrame(by_name(x, names, name)).set_axis(names, axis="columns")

    def trial_rows(self, numbers: np.ndarray) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
        """A table whose numbers and dates are read as `numbers`, and the same for an export.

        Each column has a missing value, and each category one that is unseen.
        """
        rng, rows, start = np.random.default_rng(0), len(numbers), 0
        inputs: dict[str, np.ndarray] = {}
        for number in self.numbers:
            inputs[number.name] = (numbers[:, start] + np.float64(number.origin)).astype(float)
            inputs[number.name][rng.integers(rows)] = np.nan
            start += number.width
        for category in self.categories:
            known = rng.choice(np.array(list(category.codes), object), rows - 2)
            inputs[category.name] = rng.permutation(np.array([*known, "", _TRIAL_TEXT], object))
        frame = pd.DataFrame(inputs)
        for date in (column for column in self.columns if isinstance(column, Date)):
            inputs[date.name] = inputs[date.name].round()
            frame[date.name] = inputs[date.name].astype("datetime64[s]")
        return frame, inputs

    def to_json(self) -> list[dict[str, object]]:
        return [{"kind": type(c).__name__.lower(), **c._asdict()} for c in self.columns]

    @classmethod
    def from_json(cls, document: list[dict[str, Any]]) -> Self:
        def column(kind: str, **fields: Any) -> Column:
            if kind == "date":
                fields["periods"] = tuple(fields["periods"])
            return _KINDS[kind](**fields)

        return cls(tuple(column(**fields) for fields in document))


def _where(table: str, column: str, index: np.ndarray | None) -> Where:
    return lambda row: f"{table}, row {row if index is None else index[row]}, column {column!r}"


def _warn(name: str, found: Mapping[str, pd.Series], what: str, stand_in: str) -> None:
    found = {column: cells for column, cells in found.items() if len(cells)}
    if not found:
        return
    places = [
        f"{len(cells):,} in {column!r} ({some([str(v)[:40] for v in cells.unique()], most=3)})"
        for column, cells in list(found.items())[:8]
    ]
    total = sum(map(len, found.values()))
    warn(
        f"{name} has {what} in {total:,} of its cells: {', '.join(places)}. The student takes "
        f"each for {stand_in}."
    )
