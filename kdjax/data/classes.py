"""Decides which class names, over several files, mean the same class."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path

import pandas as pd

from kdjax.data.header import fold
from kdjax.data.places import place, some
from kdjax.errors import InputError

MAX_CLASSES = 50_000

ClassName = str | int
Spellings = Mapping[str, str]
"""The class names in one file, as written, each with the place where it first stands."""

_NUMBER = re.compile(r"[-+]?(\d{1,30}(\.\d*|,(?!\d{3}$)\d+)?|\.\d+)([eE][-+]?\d{1,2})?")
_PADDED = re.compile(r"0\d")


def clean_labels(path: Path, cells: pd.Series) -> pd.Series:
    """A label column, with one encoding of each accent. Only an empty cell is missing."""
    broken = cells[cells.str.contains("\n", na=False)]
    if not broken.empty:
        raise InputError(
            f"{place(path, broken.index, 0)}: the label runs over a line break. "
            "Look for a quotation mark that is not closed."
        )
    if cells.nunique() > MAX_CLASSES:
        raise InputError(f"{path} is past the limit of {MAX_CLASSES:,} classes.")
    composed = {name: unicodedata.normalize("NFC", name) for name in cells.dropna().unique()}
    return cells.map(composed)


def label_spellings(path: Path, labels: pd.Series) -> Spellings:
    """The class names in a label column that is indexed by place."""
    firsts = labels.dropna().drop_duplicates()
    return {name: place(path, firsts.index, row) for row, name in enumerate(firsts)}


def resolve_classes(files: Sequence[Spellings]) -> dict[str, ClassName]:
    """The class that each spelling stands for.

    Where every name is a number, files may spell it differently, and whole numbers become
    integers. Other names must match exactly, and a near miss is an error.

    >>> resolve_classes([{"1.0e+00": "data.txt, line 1"}, {"1": "teacher.csv, line 1"}])
    {'1.0e+00': 1, '1': 1}
    """
    places: dict[str, str] = {}
    for spellings in files:
        places |= {name: at for name, at in spellings.items() if name not in places}
    values = {name: value for name in places if isinstance(value := _meaning(name), Decimal)}
    if len(values) < len(places):
        _refuse_twins(places, {name: fold(name) for name in places}, "only in case or spacing")
        _refuse_twins(places, values, "only in how the number is written")
        return {name: name for name in places}

    for spellings in files:
        in_file = {name: values[name] for name in spellings}
        _refuse_twins(spellings, in_file, "only in how the number is written")
    whole = all(value == int(value) and abs(value) < 2**53 for value in values.values())
    if whole and not any(map(_PADDED.match, values)):  # A code such as 007 keeps its zeros.
        return {name: int(value) for name, value in values.items()}
    firsts: dict[Decimal, str] = {}
    return {name: firsts.setdefault(value, name) for name, value in values.items()}


def rename_classes(files: Sequence[Spellings], renames: Mapping[str, str]) -> dict[str, ClassName]:
    """As `resolve_classes`, after renaming. A number is renamed however it is written.

    >>> rename_classes([{"1.0": "data.txt, line 1"}, {"walk": "a.csv, line 1"}], {"1": "walk"})
    {'1.0': 'walk', 'walk': 'walk'}
    """
    names = [name for spellings in files for name in spellings]
    known = set(map(_meaning, names))
    if unknown := [old for old in renames if _meaning(old) not in known]:
        raise InputError(
            f"--class-map renames {unknown[0]!r}, which is not among the classes: "
            f"{some(sorted(set(names)))}."
        )
    by_meaning = {_meaning(old): new for old, new in renames.items()}
    new = {name: renames.get(name) or by_meaning.get(_meaning(name), name) for name in names}
    classes = resolve_classes([{new[name]: at for name, at in file.items()} for file in files])
    return {name: classes[new[name]] for name in names}


def _meaning(name: str) -> Decimal | str:
    return Decimal(name.replace(",", ".")) if _NUMBER.fullmatch(name) else name


def _refuse_twins(places: Spellings, keys: Mapping[str, object], difference: str) -> None:
    firsts: dict[object, str] = {}
    for name, key in keys.items():
        if (first := firsts.setdefault(key, name)) != name:
            raise InputError(
                f"The classes {first!r} ({places[first]}) and {name!r} ({places[name]}) differ "
                f"{difference}. Spell them alike, merge them with --class-map, or rename one "
                "if they are two classes."
            )
