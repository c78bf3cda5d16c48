"""Takes the files on the command line to the library."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import kdjax
from kdjax import augment, runtime
from kdjax.cli.console import listing, say
from kdjax.cli.launch import describe_devices
from kdjax.cli.options import Value, find_student, import_function, parse_class_map, parse_columns
from kdjax.cli.teachers import Source, read_teacher
from kdjax.data.datafile import DataFile, place
from kdjax.data.files import read_data_file
from kdjax.data.tables import RawTable, find_columns
from kdjax.errors import InputError, warn
from kdjax.problem.cells import count_missing, is_named_as_id
from kdjax.problem.classes import ClassName, Spellings, rename_classes
from kdjax.problem.columns import Category, Date
from kdjax.sweeping.transforms import AugmentLike

_WORDS = {Category: "categories", Date: "dates"}
_MAY_MEAN_NO_LABEL = {"na", "n/a", "nan", "none", "null", "?", "-", "unlabelled", "unlabeled"}


@dataclass(frozen=True)
class Files:
    """The data, teachers and held-out rows of one command, with their classes matched up."""

    data: DataFile
    teachers: Sequence[Source]
    validation: DataFile | None
    test: DataFile | None
    weights: np.ndarray | None
    classes: Mapping[str, ClassName]
    fill: str | None
    scale: bool

    def train(
        self,
        settings: Mapping[str, Value],
        *,
        model: str | None,
        metric: str,
        invent: str | None,
        callback: str | None,
        **options: object,
    ) -> kdjax.SweepResult:
        """Calls `kdjax.sweep` with the `--set` settings and the other flags."""
        if reserved := settings.keys() & inspect.signature(kdjax.sweep).parameters.keys():
            raise InputError(
                f"--set is for settings of the method or model, and {min(reserved)} is none. "
                "See --help for the flags."
            )
        options["metric"] = import_function(metric, "metric") if ":" in metric else metric
        options["invent"] = invent and import_function(invent, "generator")
        options["callback"] = callback and import_function(callback, "callback")
        self._describe()
        runtime.cache_compilations()
        say(describe_devices())
        data, held, test = self.data, self.validation, self.test
        sweep: Callable[..., kdjax.SweepResult] = kdjax.sweep  # It checks the flags' values itself.
        with self._places_in_errors():
            return sweep(
                data.x,
                data.y(self.classes),
                teachers=[source.teacher(self.classes) for source in self.teachers],
                validation=None if held is None else (held.x, held.y(self.classes)),
                test=None if test is None else (test.x, test.y(self.classes)),
                sample_weight=self.weights,
                groups=None if data.groups is None else data.groups.to_numpy(object),
                fill=self.fill,
                scale=self.scale,
                model=model or ("lstm" if data.is_series else None),
                **options,
                **settings,
            )

    def _describe(self) -> None:
        """Shows what was read, and which teacher knows which class."""
        for rows in filter(None, [self.data, self.validation, self.test]):
            say(
                f"{rows.path}: {len(rows.values):,} {_kind(rows)}, {rows.labels.count():,} labelled"
            )
        for source in self.teachers:
            say(f"{source.name} knows {listing(sorted(set(self._known(source))))}")
        features = self.data.feature_names or ()
        if features and self.data.labels.isna().all():
            warn(
                f"{self.data.path} has no labels. If a column holds them, name it with "
                "--label-column, or the student will take it for a feature."
            )
        for name in features:
            if is_named_as_id(name):
                warn(
                    f"{self.data.path}: the column {name!r} is a feature. If it is an identifier, "
                    "name it with --id-column or --group-column."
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
    weight_column: str | None,
    columns: str | None,
    ignored_columns: Sequence[str] | None,
    category_columns: Sequence[str] | None,
    scale: bool,
    fill: str | None,
    image_size: int | None,
    by_agreement: bool,
    test: Path | None = None,
    test_labels: Path | None = None,
) -> Files:
    """Reads and checks every file."""
    renames = parse_class_map(class_map or [])
    held_files = {"validation": (validation, validation_labels), "test": (test, test_labels)}
    for flag, (path, its_labels) in held_files.items():
        if its_labels and not path:
            raise InputError(f"--{flag}-labels needs --{flag}.")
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
    rows, weights = _apart_from_weights(rows, weight_column) if weight_column else (rows, None)
    if not teachers and rows.labels.isna().all():
        raise InputError(
            f"{data} has no labels, and there is no teacher. "
            "Give --teacher, or give the labels with --label-column or --labels."
        )
    sources = [read_teacher(option, rows, id_column) for option in teachers or []]
    spellings = [rows.spellings, *(source.spellings for source in sources)]
    raw, held = None if rows.columns is None else RawTable(trained=rows.columns), {}
    for flag, (path, its_labels) in held_files.items():
        if path:
            held[flag] = read(path, rows.feature_names, rows.shape, labels=its_labels, raw=raw)
            if not held[flag].spellings and not (flag == "validation" and by_agreement):
                raise InputError(
                    f"{path} has no labels, which {flag} needs. "
                    f"Add them, or give --{flag}-labels for an array."
                )
    classes = _matched([*spellings, *(part.spellings for part in held.values())], renames)
    learnable = {classes[name] for names in spellings for name in names}
    for name, where in (pair for part in held.values() for pair in part.spellings.items()):
        if classes[name] not in learnable:
            raise InputError(
                f"{where}: neither {data} nor a teacher has the class {name!r}. "
                "Correct it, rename it with --class-map, or remove its rows."
            )
    parts = held.get("validation"), held.get("test")
    return Files(rows, sources, *parts, weights, classes, fill, scale)


def _apart_from_weights(rows: DataFile, name: str) -> tuple[DataFile, np.ndarray]:
    features = rows.feature_names or ()
    [at] = find_columns(dict(enumerate(features)), [name], str(rows.path))
    if at is None or len(features) == 1:
        raise InputError(
            f"--weight-column: {rows.path} has no column {name!r} beside its features."
        )
    table = pd.DataFrame(rows.x)
    cells = table.pop(features[at])
    weights = pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan)
    if not (usable := weights >= 0).all():
        raise InputError(
            f"{rows.place(int(usable.argmin()))}: a weight must be a number, 0 or more."
        )
    values = table if isinstance(rows.values, pd.DataFrame) else table.to_numpy()
    columns = rows.columns and {n: kind for n, kind in rows.columns.items() if n in table}
    return replace(rows, values=values, feature_names=tuple(table), columns=columns), weights


def open_student(folder: Path, *, ensemble: bool) -> kdjax.Student:
    return kdjax.load_sweep(folder).ensemble() if ensemble else kdjax.load(find_student(folder))


def read_rows_for(
    student: kdjax.Student,
    path: Path,
    *,
    id_column: str | None,
    columns: str | None,
    labels: Path | None = None,
    label_column: str | None = None,
) -> DataFile:
    """Reads rows to predict, as the student's training rows were read."""
    trained = {column.name: column for column in student._encoder.columns}
    return read_data_file(
        path,
        student.feature_names,
        student.input_shape,
        labels=labels,
        label_column=label_column,
        id_column=id_column,
        keep_gaps=student.fill is not None,
        column_names=parse_columns(columns),
        raw=RawTable(trained=trained) if trained else None,
        every_row=id_column is None,
    )


def evaluate(
    student: kdjax.Student, rows: DataFile, teachers: Sequence[Source], class_map: Sequence[str]
) -> dict[str, object]:
    """Calls `student.evaluate`, with the files' class names matched to the student's."""
    own = {str(name): name for name in student.classes}
    spellings = [rows.spellings, *(source.spellings for source in teachers)]
    renames = parse_class_map(class_map)
    found = _matched(
        [dict.fromkeys(own.keys() - renames.keys(), "the student"), *spellings], renames
    )
    known = {found.get(text, text): name for text, name in own.items()}
    for name, where in (pair for source in teachers for pair in source.spellings.items()):
        if found[name] not in known:
            raise InputError(
                f"{where}: the student has no class {name!r}. "
                "Correct it, or rename it with --class-map."
            )
    classes = {text: known.get(name, name) for text, name in found.items()}
    return student.evaluate(rows.x, rows.y(classes), [one.teacher(classes) for one in teachers])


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
            warn(f"{where}: {name!r} is read as a class. {remedy}")


def read_transforms(flags: Sequence[str]) -> AugmentLike:
    """
    >>> read_transforms(["shift=3, Flip", "time-warp"])
    [Shift(distance=3.0), Flip(chance=0.5), TimeWarp(strength=0.5)]
    """
    given = [one.strip().lower() for flag in flags for one in flag.split(",")]
    if given == ["auto"]:
        return "auto"
    transforms = []
    for text in given:
        name, has_number, number = (part.strip() for part in text.partition("="))
        try:
            kind = augment.BY_NAME[name.replace("-", "_")]
            transforms.append(kind(float(number)) if has_number else kind())  # type: ignore[call-arg]
        except (KeyError, ValueError):
            raise InputError(
                f"--augment takes auto alone, or any of {', '.join(augment.BY_NAME)}, each with "
                f"=NUMBER or without, and not {text!r}."
            ) from None
    return transforms
