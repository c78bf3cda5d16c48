"""The user's rows, labels and splits, checked before any teacher is asked."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Self, TypeAlias

import numpy as np
import numpy.typing as npt
import pandas as pd

from kdjax.errors import InputError
from kdjax.problem import lazy
from kdjax.problem.classes import UNLABELLED, Classes, ClassName, as_labels, class_names, distinct
from kdjax.problem.columns import Table, is_raw
from kdjax.problem.encoder import Encoder
from kdjax.problem.rows import (
    RawRows,
    Rows,
    by_name,
    check_index,
    concatenate,
    count_rows,
    feature_names,
    holds_integers,
    index_of,
    select,
)
from kdjax.problem.scaling import Integers
from kdjax.problem.splits import Split, Splits, Validation, hold_out, resolve

Labels: TypeAlias = npt.ArrayLike | Sequence[ClassName | None] | pd.Series

_VALIDATION = "The validation data"


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """The rows that some split uses. Every index here counts among these rows.

    Attributes:
        x: All rows as the user gave them, which is how teachers get them.
        source_rows: Where each row stands in `x`.
        rows: The rows as numbers.
        labels: Their class indices, `UNLABELLED` where no split shows a label.
        classes: It has no names yet if neither the labels nor the teachers name any.
        splits: Each split once. Seeds share one unless it depends on them.
        split_numbers: For each split's name and seed, its place in `splits`.
        encoder: How `x` became `rows`. Each split fits its own scaling.
        validation: The labelled rows of the user's validation data, and their class names.
        validation_x: The same rows as the user gave them.
    """

    x: RawRows
    source_rows: np.ndarray
    rows: Rows
    labels: np.ndarray
    classes: Classes
    splits: Sequence[Split]
    split_numbers: Mapping[tuple[Hashable, int], int]
    encoder: Encoder
    validation: tuple[Rows, np.ndarray] | None
    validation_x: RawRows | None

    @functools.cached_property
    def all_rows(self) -> Rows:
        """`rows`, and then those of `validation`."""
        return self.rows if self.validation is None else concatenate(self.rows, self.validation[0])

    @functools.cached_property
    def training_rows(self) -> np.ndarray:
        """The rows that some split trains on, which are all that teachers are asked about."""
        trains = np.zeros(len(self.labels), bool)
        for split in self.splits:
            trains[split.train] = True
        return np.flatnonzero(trains)

    def labels_of(self, split: Split) -> np.ndarray:
        """The labels of the training rows, less those that the split hides."""
        return np.where(np.isin(split.train, split.labelled), self.labels[split.train], UNLABELLED)

    def validation_of(self, split: Split) -> Validation | None:
        if len(split.validation):
            return Validation(split.validation, self.labels[split.validation])
        if self.validation is None:
            return None
        labels = self.classes.encode(self.validation[1], "The validation y")
        return Validation(len(self.labels) + np.arange(len(labels)), labels)

    def with_classes(self, count: int) -> Self:
        """Numbers the classes, for teachers that name none."""
        return dataclasses.replace(self, classes=Classes(range(count), ()))

    def with_origin(self, *, per_feature: bool) -> Self:
        """Reads the rows again from an origin, if float32 has lost a feature's differences."""
        train = self.training_rows
        rows = Rows(lazy.subset(self.rows.values, train, self.rows.values.dtype))
        rows = (
            rows if self.rows.lengths is None else rows._replace(lengths=self.rows.lengths[train])
        )
        encoder = self.encoder.fit_origin(
            self.x, self.source_rows[train], rows, per_feature=per_feature
        )
        if encoder.origin is None:
            return self
        held = self.validation and (encoder.read(self.validation_x), self.validation[1])
        rows = encoder.read(self.x, index=self.source_rows)
        return dataclasses.replace(self, rows=rows, encoder=encoder, validation=held)

    def holding_out(self, groups: Labels | None) -> Self:
        """Gives each split that has no validation rows a fifth of its labelled ones."""
        codes = None
        if groups is not None:
            names = _labels_for(self.x, groups, "groups")[self.source_rows]
            if pd.isna(names).any():
                raise InputError("groups must name a group for every row.")
            codes = pd.factorize(names)[0]
        if self.validation is not None:
            return self
        splits = [s if len(s.validation) else hold_out(s, self.labels, codes) for s in self.splits]
        return dataclasses.replace(self, splits=splits)


def read_dataset(
    x: RawRows,
    y: Labels | None = None,
    *,
    taught: Mapping[str, Sequence[ClassName]] | None = None,
    classes: Iterable[ClassName] | None = None,
    validation: tuple[RawRows, Labels] | None = None,
    splits: Splits | None = None,
    seeds: Sequence[int] = (0,),
    fill: str | None = None,
    sequential: bool = False,
    scale: bool = True,
) -> Dataset:
    """Checks the arguments of `sweep`. `taught` holds each teacher's classes, by its name.

    If the model is known to be `sequential`, validation rows may have another length.
    """
    if not count_rows(x):
        raise InputError("x has no rows.")
    if validation is not None and (
        not isinstance(validation, tuple | list) or len(validation) != 2
    ):
        raise InputError("validation must be a pair, (x, y).")
    y = _labels_for(x, y, "y")
    given, numbers = resolve(splits, seeds, ~pd.isna(y))
    used = np.unique(np.concatenate([part for split in given for part in split]))
    shown = np.concatenate([part for split in given for part in split[1:]])
    y = y[used].astype(object)
    y[~np.isin(used, shown)] = None

    known = _classes(taught or {}, distinct(y), classes)
    encoder = Encoder((), feature_names(x), fill, scales=scale)
    if not scale and not fill and holds_integers(x):
        encoder = encoder._replace(scaling=Integers())
    elif scale and not fill and isinstance(x, pd.DataFrame):
        held_out = validation and by_name(validation[0], encoder.feature_names, _VALIDATION)
        # A gap in a series is for `fill` to close.
        if any(is_raw(rows, gaps=not sequential) for rows in (select(x, used), held_out)):
            train = np.unique(np.concatenate([split.train for split in given]))
            encoder = encoder._replace(table=Table.fit(x, train))
    labels, rows = known.encode(y, "y"), encoder.read(x, "x", used)
    shape: tuple[int | None, ...] = rows.values.shape[1:]
    ragged, held, held_x = rows.lengths is not None, None, None
    if validation is not None:
        held_x, held = _read_validation(validation, encoder)
        found = held[0].values.shape[1:]
        ragged |= held[0].lengths is not None or (sequential and found[0] != shape[0])
        if found[1:] != shape[1:] or (found[0] != shape[0] and not ragged):
            raise InputError(f"The validation data has rows of shape {found}, and x of {shape}.")
    if ragged:
        shape = (None, *shape[1:])
    renumbered = [Split(*(np.searchsorted(used, part) for part in split)) for split in given]
    encoder = encoder._replace(
        input_shape=(len(encoder.table.columns),) if encoder.table else shape
    )
    return Dataset(x, used, rows, labels, known, renumbered, numbers, encoder, held, held_x)


def _classes(
    taught: Mapping[str, Sequence[ClassName]],
    labelled: Sequence[ClassName],
    listed: Iterable[ClassName] | None,
) -> Classes:
    names = [name for own in taught.values() for name in own]
    classes = Classes(names, labelled, None if listed is None else class_names(listed))
    for teacher, own in taught.items():
        classes.indices(own, f"Teacher {teacher!r}")
    return classes


def _read_validation(
    validation: tuple[RawRows, Labels], encoder: Encoder
) -> tuple[RawRows, tuple[Rows, np.ndarray]]:
    name = _VALIDATION
    x = by_name(validation[0], encoder.feature_names, name)
    y = _labels_for(x, validation[1], "The validation y", name)
    if not len(labelled := np.flatnonzero(~pd.isna(y))):
        raise InputError(f"{name} has no labelled row.")
    rows = encoder.read(x, name, labelled)
    return x if len(labelled) == len(y) else select(x, labelled), (rows, y[labelled])


def _labels_for(x: RawRows, y: Labels | None, name: str, x_name: str = "x") -> np.ndarray:
    labels = as_labels(y, count_rows(x, x_name), name)
    check_index(index_of(y), x, name)
    return labels
