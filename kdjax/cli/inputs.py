"""Takes the files on the command line to the library."""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd

import kdjax
from kdjax import runtime
from kdjax.cli.console import listing, say
from kdjax.cli.launch import describe_devices
from kdjax.cli.options import Value, parse_class_map, parse_columns
from kdjax.cli.teachers import Source, read_teacher
from kdjax.data.datafile import DataFile, place
from kdjax.data.files import read_data_file
from kdjax.data.tables import RawTable
from kdjax.errors import InputError
from kdjax.problem.cells import count_missing, is_named_as_id
from kdjax.problem.classes import ClassName, Spellings, rename_classes
from kdjax.problem.columns import Category, Date
from kdjax.problem.encoder import RawTableScaling

_WORDS = {Category: "categories", Date: "dates"}
_MAY_MEAN_NO_LABEL = {"na", "n/a", "nan", "none", "null", "?", "-", "unlabelled", "unlabeled"}


@dataclass(frozen=True)
class Files:
    """The data, teachers and validation rows of one command, with their classes matched up."""

    data: DataFile
    teachers: Sequence[Source]
    validation: DataFile | None
    classes: Mapping[str, ClassName]
    fill: str | None
    scale: bool

    def train(
        self, settings: Mapping[str, Value], *, model: str | None, **options: object
    ) -> kdjax.SweepResult:
        """Calls `kdjax.sweep` with the `--set` settings and the other flags."""
        if reserved := settings.keys() & inspect.signature(kdjax.sweep).parameters.keys():
            raise InputError(
                f"--set is for settings of the method or model, and {min(reserved)} is none. "
                "See --help for the flags."
            )
        self._describe()
        runtime.cache_compilations()
        say(describe_devices())
        data, held = self.data, self.validation
        sweep: Callable[..., kdjax.SweepResult] = kdjax.sweep  # It checks the flags' values itself.
        with self._places_in_errors():
            return sweep(
                data.x,
                data.y(self.classes),
                teachers=[source.teacher(self.classes) for source in self.teachers],
                validation=None if held is None else (held.x, held.y(self.classes)),
                groups=None if data.groups is None else data.groups.to_numpy(object),
                fill=self.fill,
                scale=self.scale,
                model=model or ("lstm" if data.is_series else None),
                **options,
                **settings,
            )

    def _describe(self) -> None:
        """Shows what was read, and which teacher knows which class."""
        for rows in filter(None, [self.data, self.validation]):
            say(
                f"{rows.path}: {len(rows.values):,} {_kind(rows)}, {rows.labels.count():,} labelled"
            )
        for source in self.teachers:
            say(f"{source.name} knows {listing(sorted(set(self._known(source))))}")
        features = self.data.feature_names or ()
        if features and self.data.labels.isna().all():
            warnings.warn(
                f"{self.data.path} has no labels. If a column holds them, name it with "
                "--label-column, or the student will take it for a feature.",
                stacklevel=1,
            )
        for name in features:
            if is_named_as_id(name):
                warnings.warn(
                    f"{self.data.path}: the column {name!r} is a feature. If it is an identifier, "
                    "name it with --id-column or --group-column.",
                    stacklevel=1,
                )
        if untaught := self._untaught():
            if self.teachers:
                say(f"No teacher knows {listing(sorted(untaught))}")
            _question_placeholders(untaught)

    @contextmanager
    def _places_in_errors(self) -> Iterator[None]:
        """Adds the place in its file to an error about a teacher's row."""
        try:
            yield
        except InputError as error:
            source = next((s for s in self.teachers if s.name == error.teacher), None)
            if source is None or error.row is None:
                raise
            if source.lines is None:
                where = self.data.place(error.row)
            else:
                where = place(Path(source.name), source.lines, error.row)
            raise InputError(f"{where}: {error}") from error

    def _known(self, teacher: Source) -> list[ClassName]:
        return [self.classes[name] for name in teacher.names]

    def _untaught(self) -> dict[ClassName, str]:
        """The classes that only the labels name, each with its first place."""
        taught = {name for source in self.teachers for name in self._known(source)}
        places = {self.classes[name]: at for name, at in self.data.spellings.items()}
        return {name: at for name, at in places.items() if name not in taught}


def read_files(
    data: Path,
    *,
    teachers: Sequence[str] | None,
    class_map: Sequence[str] | None,
    labels: Path | None,
    validation: Path | None,
    validation_labels: Path | None,
    label_column: str | None,
    id_column: str | None,
    group_column: str | None,
    columns: str | None,
    ignored_columns: Sequence[str] | None,
    category_columns: Sequence[str] | None,
    scale: bool,
    fill: str | None,
    image_size: int | None,
) -> Files:
    """Reads and checks every file."""
    renames = parse_class_map(class_map or [])
    if validation_labels and not validation:
        raise InputError("--validation-labels needs --validation.")
    raw = RawTable(category_columns or ()) if scale and not fill else None
    if category_columns and not raw:
        raise InputError("--category-column does not go with --fill or --no-scale.")
    read = partial(
        read_data_file,
        label_column=label_column,
        keep_gaps=fill is not None,
        column_names=parse_columns(columns),
    )
    rows = read(
        data,
        labels=labels,
        id_column=id_column,
        group_column=group_column,
        image_size=image_size,
        ignored_columns=ignored_columns or (),
        raw=raw,
    )
    if not teachers and rows.labels.isna().all():
        raise InputError(
            f"{data} has no labels, and there is no teacher. "
            "Give --teacher, or give the labels with --label-column or --labels."
        )
    sources = [read_teacher(option, rows, id_column) for option in teachers or []]
    spellings = [rows.spellings, *(source.spellings for source in sources)]
    if validation is None:
        return Files(rows, sources, None, _matched(spellings, renames), fill, scale)

    raw = None if rows.columns is None else RawTable(trained=rows.columns)
    held = read(validation, rows.feature_names, rows.shape, labels=validation_labels, raw=raw)
    if not held.spellings:
        raise InputError(
            f"{validation} has no labels, which validation needs. "
            "Add them, or give --validation-labels for an array."
        )
    classes = _matched([*spellings, held.spellings], renames)
    learnable = {classes[name] for names in spellings for name in names}
    for name, where in held.spellings.items():
        if classes[name] not in learnable:
            raise InputError(
                f"{where}: neither {data} nor a teacher has the class {name!r}. "
                "Correct it, rename it with --class-map, or remove its rows."
            )
    return Files(rows, sources, held, classes, fill, scale)


def read_rows_for(
    student: kdjax.Student, path: Path, *, id_column: str | None, columns: str | None
) -> DataFile:
    """Reads rows to predict, as the student's training rows were read."""
    raw = None
    if isinstance(student.scaling, RawTableScaling):
        raw = RawTable(trained={column.name: column for column in student.scaling.table.columns})
    return read_data_file(
        path,
        student.feature_names,
        student.input_shape,
        id_column=id_column,
        keep_gaps=student.fill is not None,
        column_names=parse_columns(columns),
        raw=raw,
    )


def _matched(files: Sequence[Spellings], renames: Mapping[str, str]) -> dict[str, ClassName]:
    """The class of each name. Some files end each line with a full stop, and so each label."""
    renames = dict(renames)
    for file in files:
        others = {name for other in files if other is not file for name in other}
        stops = all(name.endswith(".") and name[:-1] in others for name in file)
        if file and stops and file.keys().isdisjoint(others | renames.keys()):
            say(f"{next(iter(file.values()))}: the labels' full stops are left out")
            renames |= {name: renames.get(name[:-1], name[:-1]) for name in file}
    return rename_classes(files, renames)


def _kind(rows: DataFile) -> str:
    steps, *rest = rows.shape
    if rows.is_series:
        length = "unequal length" if steps is None else f"length {steps:,}"
        return f"series of {length}" + (f", {rest[0]} channels" if rest else "")
    return f"rows of shape {rows.shape}" if rest else f"rows, {steps:,} features{_contents(rows)}"


def _contents(rows: DataFile) -> str:
    """What a raw table holds beside numbers, so that a misread column shows."""
    if rows.columns is None:
        return ""
    table, kinds = pd.DataFrame(rows.x), defaultdict(list)
    for name, column in rows.columns.items():
        kinds[type(column)].append(name)
    parts = [f"{word}: {listing(kinds[kind])}" for kind, word in _WORDS.items() if kinds[kind]]
    missing = table.drop(columns=list(rows.columns)).isna().to_numpy().sum()
    missing += sum(count_missing(table[name]) for name in rows.columns)
    parts += [f"missing values: {missing:,}"] if missing else []
    return f" ({'; '.join(parts)})" if parts else ""


def _question_placeholders(untaught: Mapping[ClassName, str]) -> None:
    remedy = "If it means 'no label', leave those cells empty, or NaN in an array."
    for name, where in untaught.items():
        if str(name) == "-1":
            raise InputError(
                f"{where}: no teacher knows the label -1. {remedy} "
                "If it is a class, rename it with --class-map."
            )
        if str(name).lower() in _MAY_MEAN_NO_LABEL:
            warnings.warn(f"{where}: {name!r} is read as a class. {remedy}", stacklevel=1)
