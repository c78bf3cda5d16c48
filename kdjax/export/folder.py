"""A saved student on disk.

`student.json` names the folder of its weights. A save writes new weights beside the old and then
renames one file, so a save that is cut short leaves the old student whole.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kdjax import storage
from kdjax.errors import InputError
from kdjax.export import description
from kdjax.folders import CHECKPOINT

_DESCRIPTION = "student.json"
_WEIGHTS = re.compile(r"weights-[0-9a-f]{8}")


def check_destination(path: str | os.PathLike[str]) -> None:
    """Refuses a place where saving a student would fail, or mix it with unrelated files."""
    path = Path(path).absolute()
    folder = next(place for place in (path, *path.parents) if place.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot save a student in {path}: {folder} is not a writable folder.")
    if folder != path or (path / _DESCRIPTION).exists():
        return
    if any(not _WEIGHTS.match(e.name) and e.name != CHECKPOINT for e in path.iterdir()):
        raise InputError(f"{path} holds other files and no student. Choose a new or empty folder.")


def write(path: Path, student: description.Description, variables: Any) -> None:
    check_destination(path)
    weights = path / f"weights-{uuid.uuid4().hex[:8]}"
    text = description.dumps(student, weights=weights.name)
    try:
        storage.write_arrays(weights, variables)
        storage.replace_text(path / _DESCRIPTION, text, draft=weights.with_suffix(".json"))
    except OSError:
        _remove(path.glob(f"{weights.name}*"))
        raise
    _remove(e for e in path.iterdir() if _WEIGHTS.match(e.name) and e.name != weights.name)


def _remove(entries: Iterable[Path]) -> None:
    for entry in list(entries):
        (shutil.rmtree if entry.is_dir() else os.remove)(entry)


def read_description(path: Path) -> Any:
    try:
        return json.loads((path / _DESCRIPTION).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not a saved student: {error}.") from None


def read_variables(path: Path, document: dict[str, Any], shapes: Any) -> Any:
    if not _WEIGHTS.fullmatch(name := str(document.get("weights"))):
        raise InputError(f"{path / _DESCRIPTION} names no folder of weights.")
    try:
        return storage.read_arrays(path / name, shapes)
    except ValueError as error:
        raise InputError(
            f"The weights in {path} are damaged or do not fit the model: {error}"
        ) from error
