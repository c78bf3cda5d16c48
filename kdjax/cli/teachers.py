"""From a `--teacher` option to a `Teacher`."""

import functools
import hashlib
import pkgutil
import re
import sys
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

import kdjax
from kdjax.cli.folders import find_student
from kdjax.data.classes import ClassName, Spellings
from kdjax.data.predictions import read_predictions
from kdjax.data.rows import Rows
from kdjax.data.sheet import read_text
from kdjax.errors import InputError

_SETTINGS = ("classes", "outputs", "positive", "batch_size", "cache", "check_repeatable")
_FUNCTION = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


@dataclass(frozen=True)
class Source:
    """A teacher whose class names are still as written, to be matched with the other files'."""

    name: str
    make: Callable[..., kdjax.Teacher]
    names: tuple[str, ...]
    place: str
    settings: Mapping[str, Any]
    lines: pd.Index | None = None
    """For saved answers, the place in their file of each row of the data."""

    @property
    def spellings(self) -> Spellings:
        return dict.fromkeys(self.names, self.place)

    def teacher(self, classes: Mapping[str, ClassName]) -> kdjax.Teacher:
        settings = dict(self.settings)
        if "positive" in settings:
            settings["positive"] = classes[settings["positive"]]
        teacher = self.make([classes[name] for name in self.names], name=self.name, **settings)
        teacher._own_names = self.names
        return teacher


def read_teacher(option: str, data: Rows, id_column: str | None) -> Source:
    """Opens what a `--teacher` names. Nothing is asked of it yet."""
    name, settings = parse_teacher(option)
    path, names = Path(name), settings.pop("classes", ())
    place, lines = f"--teacher {name}", None
    make: Callable[..., kdjax.Teacher]
    if path.is_dir():
        student = kdjax.load(find_student(path))
        make = functools.partial(kdjax.Teacher.from_student, student)
        names = _own_names(name, tuple(map(str, student.classes)), names)
        settings = _cached_by_content(settings, find_student(path))
    elif path.suffix.lower() == ".onnx":
        make = functools.partial(kdjax.Teacher.from_onnx, path)
        settings = _cached_by_content(settings, path)
    elif _FUNCTION.fullmatch(name) and not path.exists():
        make = functools.partial(kdjax.Teacher, _import_function(name))
    else:
        saved = read_predictions(path, data, id_column)
        make, lines = functools.partial(kdjax.Teacher.from_probs, saved.probs), saved.lines
        if saved.names and "positive" not in settings:
            names, place = _own_names(name, saved.names, names), saved.header
        _check_width(name, saved.probs.shape[1], names, "positive" in settings)
    if not names:
        raise InputError(f"Name the classes of {name} in order: --teacher {name}:classes=cat,dog")
    if settings.get("positive", names[0]) not in names:
        raise InputError(f"--teacher {name}: positive= must be one of its classes=.")
    return Source(name, make, names, place, settings, lines)


def parse_teacher(option: str) -> tuple[str, dict[str, Any]]:
    """
    >>> parse_teacher("service:ask:classes=cat, dog:batch-size=8")
    ('service:ask', {'classes': ('cat', 'dog'), 'batch_size': 8})
    """
    name, *parts = re.split(r":([\w-]+)=", option)
    settings: dict[str, Any] = {}
    for key, value in zip(parts[::2], parts[1::2], strict=True):
        key = key.lower().replace("-", "_")
        if key not in _SETTINGS or key in settings or not value.strip():
            raise InputError(
                f"Cannot read {key}={value} in --teacher {name}. Give a value, once, to any of "
                f"{', '.join(_SETTINGS)}."
            )
        settings[key] = _value(name, key, value.strip())
    return name, settings


def _value(teacher: str, key: str, text: str) -> Any:
    match key:
        case "classes":
            listed = text[0] == "@"
            cells = read_text(Path(text[1:])).strip().split("\n") if listed else text.split(",")
            if not all(names := tuple(unicodedata.normalize("NFC", c.strip()) for c in cells)):
                raise InputError(f"--teacher {teacher}: classes={text} has an empty name.")
            return names
        case "positive":
            return unicodedata.normalize("NFC", text)
        case "batch_size":
            if not text.isdecimal() or not int(text):
                raise InputError(f"--teacher {teacher}: batch_size must be 1 or more, not {text}.")
            return int(text)
        case "check_repeatable":
            if text.lower() not in ("true", "false"):
                raise InputError(f"--teacher {teacher}: {key} is true or false, not {text}.")
            return text.lower() == "true"
        case "outputs" if text not in ("probabilities", "logits"):
            raise InputError(
                f"--teacher {teacher}: outputs is probabilities or logits, not {text}."
            )
    return text


def _own_names(teacher: str, own: tuple[str, ...], given: tuple[str, ...]) -> tuple[str, ...]:
    if given:
        raise InputError(
            f"{teacher} names its own classes. Rename them with --class-map, or add positive= "
            "if its one column is for one class of two."
        )
    return own


def _check_width(teacher: str, width: int, names: tuple[str, ...], positive: bool) -> None:
    if width == 1 and not positive:
        raise InputError(
            f"{teacher} has one column. If it is for one class of two, write "
            f"--teacher {teacher}:classes=no,yes:positive=yes"
        )
    if names and width != (1 if positive else len(names)):
        expected = "positive= is for one" if positive else f"classes= names {len(names)}"
        raise InputError(f"{teacher} has {width} columns, but {expected}.")


def _cached_by_content(settings: dict[str, Any], model: Path) -> dict[str, Any]:
    """A model that is trained again under its old name must not get its old answers."""
    if "cache" not in settings:
        return settings
    digest = hashlib.sha256()
    # Large ONNX models keep their weights beside them, as `model.onnx.data`.
    files = model.rglob("*") if model.is_dir() else [model, Path(f"{model}.data")]
    for path in sorted(filter(Path.is_file, files)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return settings | {"cache": Path(settings["cache"], digest.hexdigest()[:16])}


def _import_function(name: str) -> Callable[[Any], Any]:
    # `python -m kdjax` looks in the working folder by itself, and the `kdjax` script does not.
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        function = pkgutil.resolve_name(name)
    except Exception as error:
        raise InputError(
            f"Cannot import the teacher {name}: {error!r}. Write it as module:function, "
            "with no .py, and run kdjax in the module's folder."
        ) from error
    if not callable(function):
        raise InputError(f"The teacher {name} is a {type(function).__name__}, not a function.")

    def predict(rows: Any) -> Any:
        try:
            return function(rows)
        except Exception as error:
            raise InputError(f"The teacher {name} raised {error!r}.") from error

    return predict
