"""Takes the files on the command line to the library."""

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kdjax
from kdjax import runtime
from kdjax.cli.console import listing, say
from kdjax.data.classes import ClassName, resolve_classes
from kdjax.data.files import read_rows, read_rows_like
from kdjax.data.predictions import Predictions, read_predictions
from kdjax.data.rows import Rows
from kdjax.errors import InputError

_MAY_MEAN_NO_LABEL = {"na", "n/a", "nan", "none", "null", "?", "-", "unlabelled", "unlabeled"}


@dataclass(frozen=True)
class Problem:
    """The data, teachers and validation rows of one command, with their classes matched up."""

    data: Rows
    teachers: Sequence[Predictions]
    validation: Rows | None
    classes: Mapping[str, ClassName]

    def train(
        self, settings: Mapping[str, Any], *, model: str | None, **options: Any
    ) -> kdjax.SweepResult:
        """Calls `kdjax.sweep` with the `--set` settings and the other flags."""
        if reserved := settings.keys() & inspect.signature(kdjax.sweep).parameters.keys():
            raise InputError(
                f"--set is for settings of the method or model, and {min(reserved)} is none. "
                "See --help for the flags."
            )
        self._describe()
        runtime.cache_compilations()
        held = self.validation
        with self._lines_in_errors():
            return kdjax.sweep(
                self.data.x,
                self.data.y(self.classes),
                teachers=[
                    kdjax.Teacher.from_probs(file.probs, self._known(file), name=str(file.path))
                    for file in self.teachers
                ],
                validation=None if held is None else (held.x, held.y(self.classes)),
                model=model or ("lstm" if self.data.is_series else None),
                **options,
                **settings,
            )

    def _describe(self) -> None:
        """Shows what was read, and which teacher knows which class."""
        for rows in filter(None, [self.data, self.validation]):
            count, width = rows.values.shape
            kind = f"series of length {width:,}" if rows.is_series else f"rows, {width:,} features"
            say(f"{rows.path}: {count:,} {kind}, {rows.labels.count():,} labelled")
        for file in self.teachers:
            say(f"{file.path} knows {listing(sorted(set(self._known(file))))}")
        if self.data.labels.isna().all() and not self.data.is_series:
            warnings.warn(
                f"{self.data.path} has no labels. If a column holds them, name it with "
                "--label-column, or the student will take it for a feature.",
                stacklevel=1,
            )
        if untaught := self._untaught():
            if self.teachers:
                say(f"No teacher knows {listing(sorted(untaught))}")
            _question_placeholders(untaught)

    @contextmanager
    def _lines_in_errors(self) -> Iterator[None]:
        """Adds the file's line to an error about a teacher's row."""
        try:
            yield
        except InputError as error:
            lines = {str(file.path): file.lines for file in self.teachers}
            if error.row is None or error.teacher not in lines:
                raise
            line = lines[error.teacher][error.row]
            raise InputError(f"{error.teacher}, line {line}: {error}") from error

    def _known(self, teacher: Predictions) -> list[ClassName]:
        return [self.classes[name] for name in teacher.names]

    def _untaught(self) -> dict[ClassName, str]:
        """The classes that only the labels name, each with its first place."""
        taught = {name for file in self.teachers for name in self._known(file)}
        places = {self.classes[name]: place for name, place in self.data.spellings.items()}
        return {name: place for name, place in places.items() if name not in taught}


def read_problem(
    data: Path, teachers: Sequence[Path], validation: Path | None, label_column: str | None
) -> Problem:
    """Reads and checks every file."""
    rows = read_rows(data, label_column=label_column)
    if not teachers and rows.labels.isna().all():
        raise InputError(
            f"{data} has no labels, and there is no teacher. "
            "Give --teacher FILE, or name the column of labels with --label-column."
        )
    predictions = [read_predictions(path, rows) for path in teachers]
    spellings = [rows.spellings, *(file.spellings for file in predictions)]
    if validation is None:
        return Problem(rows, predictions, None, resolve_classes(spellings))

    shape = rows.values.shape[1:]
    held = read_rows_like(validation, rows.feature_names, shape, label_column=label_column)
    if not held.spellings:
        raise InputError(f"{validation} has no labels, which validation needs.")
    classes = resolve_classes([*spellings, held.spellings])
    learnable = {classes[name] for names in spellings for name in names}
    for name, place in held.spellings.items():
        if classes[name] not in learnable:
            raise InputError(
                f"{place}: neither {data} nor a teacher has the class {name!r}. "
                "Correct it, or remove its rows."
            )
    return Problem(rows, predictions, held, classes)


def _question_placeholders(untaught: Mapping[ClassName, str]) -> None:
    remedy = "If it means 'no label', leave those cells empty."
    for name, place in untaught.items():
        if str(name) == "-1":
            raise InputError(
                f"{place}: no teacher knows the label -1. {remedy} If it is a class, rename it."
            )
        if str(name).lower() in _MAY_MEAN_NO_LABEL:
            warnings.warn(f"{place}: {name!r} is read as a class. {remedy}", stacklevel=1)
