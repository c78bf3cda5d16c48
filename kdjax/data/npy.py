"""NumPy's `.npy` and `.npz`. Arrays of Python objects are refused, never unpickled."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap, read_array

from kdjax.data.arrays import check_size
from kdjax.data.places import some
from kdjax.errors import InputError


def read_npy(path: Path) -> np.ndarray:
    with _explained(path), path.open("rb") as file:
        check_size(path, path.stat().st_size)
        return read_array(file, allow_pickle=False)


def map_npy(path: Path) -> np.ndarray:
    """The array, read from disk only as it is used, so of any size."""
    with _explained(path):
        return np.asarray(open_memmap(path, mode="r"))


def read_npz(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """The array `x`, or the only array, and `y` if there is one."""
    with _explained(path), zipfile.ZipFile(path) as archive:
        members = {info.filename.removesuffix(".npy").lower(): info for info in archive.infolist()}
        if "x" not in members and len(members) != 1:
            raise InputError(
                f"{path} holds the arrays {some(list(members))}. "
                "Name the rows x and the labels y: `np.savez(path, x=..., y=...)`."
            )
        wanted = [members[name] for name in "xy" if name in members] or list(members.values())
        check_size(path, sum(info.file_size for info in wanted))
        x, *y = (read_array(archive.open(info), allow_pickle=False) for info in wanted)
    return x, y[0] if y else None


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error) or "Python objects" in str(error):
            raise InputError(
                f"{path} holds Python objects, which are unsafe to load. Save numbers with "
                "`.astype(float)` and text with `.astype(str)`."
            ) from error
        raise InputError(f"{path} is damaged, or NumPy did not save it: {error}.") from error
