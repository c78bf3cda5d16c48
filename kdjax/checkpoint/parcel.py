"""Named arrays in a folder that is either whole or known not to be."""

import json
import shutil
import zlib
from pathlib import Path

import jax
import numpy as np

from kdjax import storage
from kdjax.checkpoint.snapshots import Arrays

_INDEX = "index.json"
_ARRAYS = "arrays"


def write(folder: Path, arrays: Arrays) -> None:
    """The index goes last, so a write that is cut short leaves none.

    Raises:
        OSError: If it could not be written. Nothing is left of it.
    """
    entries = [[name, array.dtype.name, array.shape] for name, array in arrays.items()]
    index = json.dumps({"arrays": entries, "crc32": _checksum(arrays)})
    # Orbax takes no empty array, and gives some characters in a name a meaning.
    numbered = {str(number): x for number, x in enumerate(arrays.values()) if x.size}
    try:
        remove(folder)
        folder.mkdir()
        storage.write_arrays(folder / _ARRAYS, numbered)
        storage.replace_text(folder / _INDEX, index, draft=folder / "draft.json")
    except OSError:
        remove(folder)
        raise


def remove(folder: Path) -> None:
    """The index goes first, so that half a removal does not look like damage."""
    (folder / _INDEX).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def was_finished(folder: Path) -> bool:
    return (folder / _INDEX).exists()


def read(folder: Path) -> Arrays:
    """Raises `ValueError` if it is damaged."""
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        shapes = {
            name: jax.ShapeDtypeStruct(shape, np.dtype(dtype))
            for name, dtype, shape in index["arrays"]
        }
        numbered = {str(number): x for number, x in enumerate(shapes.values()) if x.size}
        stored, checksum = storage.read_arrays(folder / _ARRAYS, numbered), index["crc32"]
    except (OSError, KeyError, TypeError) as error:
        raise ValueError(error) from error
    arrays = {
        name: stored[str(number)] if x.size else np.empty(x.shape, x.dtype)
        for number, (name, x) in enumerate(shapes.items())
    }
    if _checksum(arrays) != checksum:
        raise ValueError("its checksum is wrong")
    return arrays


def _checksum(arrays: Arrays) -> int:
    checksum = 0
    for name, array in arrays.items():
        checksum = zlib.crc32(array.tobytes(), zlib.crc32(name.encode(), checksum))
    return checksum
