"""A saved student on disk. This is the only module that uses Orbax, which is slow to import.

`student.json` names the folder of its weights. A save writes new weights beside the old and then
renames one file, so a save that is cut short leaves the old student whole.
"""

import json
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kdjax.errors import InputError
from kdjax.export import description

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
    if any(not _WEIGHTS.match(entry.name) for entry in path.iterdir()):
        raise InputError(f"{path} holds other files and no student. Choose a new or empty folder.")


def write(path: Path, student: description.Description, variables: Any) -> None:
    import orbax.checkpoint as ocp

    check_destination(path)
    weights = path.resolve() / f"weights-{uuid.uuid4().hex[:8]}"
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(weights, jax.tree.map(np.asarray, variables))
    text = description.dumps(student, weights=weights.name)
    draft = weights.with_suffix(".json")
    with draft.open("w", encoding="utf-8") as file:
        print(text, file=file, flush=True)
        os.fsync(file.fileno())
    draft.replace(path / _DESCRIPTION)
    for entry in path.iterdir():
        if _WEIGHTS.match(entry.name) and entry.name != weights.name:
            (shutil.rmtree if entry.is_dir() else os.remove)(entry)


def read_description(path: Path) -> Any:
    try:
        return json.loads((path / _DESCRIPTION).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not a saved student: {error}.") from None


def read_variables(path: Path, document: dict[str, Any], shapes: Any) -> Any:
    """Restores into host arrays of these `shapes`, so the devices that saved do not matter."""
    import orbax.checkpoint as ocp

    if not _WEIGHTS.fullmatch(name := str(document.get("weights"))):
        raise InputError(f"{path / _DESCRIPTION} names no folder of weights.")
    target = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), shapes)
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            variables = checkpointer.restore(path.resolve() / name, target)
        if jax.tree.map(np.shape, variables) != jax.tree.map(np.shape, target):
            raise ValueError("their shapes differ")
    except Exception as error:  # Orbax and TensorStore report damage with many types
        raise InputError(
            f"The weights in {path} are damaged or do not fit the model: "
            f"{' '.join(str(error).split())[:200]}"
        ) from error
    return variables
