"""A sweep's checkpoint on disk.

    sweep.json       the format's version, and what the sweep is
    answers/         what the teachers said
    finished-N/      the runs that finished a stage since the save before; never rewritten
    running-N/       the runs that were under way; the last two are kept

Each of the folders is a save: named arrays, and an index that is written last. No save changes
what an earlier one wrote, so if one fails, the one before it still stands.
"""

import contextlib
import json
import os
import re
import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import jax
import numpy as np

from kdjax import storage
from kdjax.checkpoint.differences import Identity, differences
from kdjax.checkpoint.snapshots import Arrays, Snapshot, pack, unpack
from kdjax.errors import InputError

FORMAT = "kdjax-checkpoint"
VERSION = 2

_MANIFEST, _LOCK, _ANSWERS = "sweep.json", "lock", "answers"
_INDEX, _ARRAYS = "index.json", "arrays"
_SAVE = re.compile(r"(finished|running)-(\d{6,})")
_DAMAGED = "damaged-"
_OLD_DRAFT = "draft.json"  # kdjax 0.1.0 left one if it was killed


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keeps other processes out of `out`. The lock ends with its process, however that ends."""
    folder = storage.local_path(out) / storage.CHECKPOINT
    storage.check_writable(folder, f"keep a checkpoint in {out}")
    _check_is_ours(folder)
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = _acquire(folder / _LOCK, out)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            # A sweep that saved nothing leaves nothing.
            if not storage.own_document(folder / _MANIFEST, FORMAT):
                (folder / _LOCK).unlink()
                for path in made:
                    path.rmdir()
        lock.release()


def _check_is_ours(folder: Path) -> None:
    def is_ours(entry: Path) -> bool:
        if entry.name == _LOCK:
            return storage.is_regular_file(entry) and not entry.stat().st_size
        return storage.is_draft(entry) or entry.name.startswith((_DAMAGED, _OLD_DRAFT))

    if storage.own_document(folder / _MANIFEST, FORMAT):
        return
    if os.path.lexists(folder / _MANIFEST):
        raise InputError(
            f"{folder / _MANIFEST} is damaged, or is not one that kdjax wrote. Nothing was "
            f"changed. Choose another folder, or move {folder} away to start afresh."
        )
    if not all(map(is_ours, folder.glob("*"))):
        raise InputError(
            f"{folder} holds other files and has no {_MANIFEST}. Move it, or choose another folder."
        )


def _acquire(path: Path, out: Path) -> filelock.BaseFileLock:
    path.open("a").close()  # so that an error below is about locking, and not about the file
    # A lock that is only a file would outlive a killed job, and keep its successor out.
    lock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(
            f"Another process is working in {out}. Wait for it, or choose another folder."
        ) from None
    except OSError as error:
        warnings.warn(
            f"The file system cannot lock {out} ({error.strerror}), so the work goes on without a "
            "lock. Run only one process in that folder, or mount the disk with flock enabled.",
            stacklevel=1,
        )
    return lock


class Checkpoint:
    """The checkpoint in the folder `out`, whose lock the caller holds."""

    def __init__(self, out: Path, identity: Identity):
        """Starts one, or takes up the one that is there if it is of the same sweep."""
        self._out, self._folder = out, out / storage.CHECKPOINT
        self.version = VERSION
        self._is_new = not (self._folder / _MANIFEST).exists()
        if self._is_new:
            manifest = {"format": FORMAT, "version": VERSION, "sweep": identity}
            storage.write_text(self._folder / _MANIFEST, json.dumps(manifest))
        else:
            self._check(identity)
        storage.remove_drafts(self._folder)
        self._number = max((number for number, _ in self._saves()), default=0)

    def _check(self, identity: Identity) -> None:
        path = self._folder / _MANIFEST
        try:
            document = json.loads(path.read_bytes())
            form, saved = (document["format"], document["version"]), dict(document["sweep"])
        except (ValueError, KeyError, TypeError):
            raise self.refusal(f"its {_MANIFEST} is damaged") from None
        if form not in ((FORMAT, 1), (FORMAT, VERSION)):
            raise InputError(f"{path} has the format {form}, which needs a later kdjax.")
        if found := differences(saved, identity):
            raise self.refusal(found)
        self.version = form[1]

    def refusal(self, reason: str) -> InputError:
        return InputError(
            f"Cannot carry on from the checkpoint in {self._out}: {reason}. Nothing was changed. "
            f"Choose another folder, or delete {self._folder} to start afresh."
        )

    def read_answers(self) -> Arrays | None:
        return _read_or_set_aside(self._folder / _ANSWERS)

    def write_answers(self, answers: Arrays) -> None:
        write_save(self._folder / _ANSWERS, answers)

    def read(self) -> Iterator[Snapshot]:
        """Every snapshot that is whole, the oldest first."""
        for _, path in self._saves():
            yield from unpack(_read_or_set_aside(path) or {})

    def write(self, kind: str, snapshots: Sequence[Snapshot]) -> None:
        """Adds "finished" or "running" snapshots."""
        self._number += 1
        write_save(self._folder / f"{kind}-{self._number:06}", pack(snapshots))
        for path in list(filter(is_whole, self._running()))[:-2]:
            _remove_save(path)

    def finish(self) -> None:
        """Removes what only an unfinished sweep needs."""
        for path in self._running():
            _remove_save(path)

    def abandon(self, *, even_with_saves: bool = False) -> None:
        """Frees the folder for a corrected sweep, if this one began it and saved no training."""
        if even_with_saves or (self._is_new and not self._saves()):
            for path in [*(path for _, path in self._saves()), self._folder / _ANSWERS]:
                _remove_save(path)
            (self._folder / _MANIFEST).unlink()

    def _saves(self) -> list[tuple[int, Path]]:
        matches = ((_SAVE.fullmatch(path.name), path) for path in self._folder.iterdir())
        return sorted((int(match[2]), path) for match, path in matches if match)

    def _running(self) -> list[Path]:
        return [path for _, path in self._saves() if path.name.startswith("running")]


def write_save(folder: Path, arrays: Arrays) -> None:
    """Writes the index last, so a write that is cut short leaves none.

    Raises:
        OSError: If it could not be written. Nothing is left of it.
    """
    entries = [[name, array.dtype.name, array.shape] for name, array in arrays.items()]
    index = json.dumps({"arrays": entries, "crc32": _checksum(arrays)})
    # Orbax takes no empty array, and gives some characters in a name a meaning.
    numbered = {str(number): x for number, x in enumerate(arrays.values()) if x.size}
    _remove_save(folder)
    folder.mkdir(exist_ok=True)
    try:
        storage.write_arrays(folder / _ARRAYS, numbered)
        storage.write_text(folder / _INDEX, index)
    except OSError:
        _remove_save(folder)
        raise


def is_whole(folder: Path) -> bool:
    """Whether the save was written to its end."""
    return (folder / _INDEX).exists()


def read_save(folder: Path) -> Arrays:
    """Raises `ValueError` if it is damaged."""
    shapes, checksum = _read_index(folder)
    numbered = {str(number): x for number, x in enumerate(shapes.values()) if x.size}
    stored = storage.read_arrays(folder / _ARRAYS, numbered)
    arrays = {
        name: stored[str(number)] if x.size else np.empty(x.shape, x.dtype)
        for number, (name, x) in enumerate(shapes.items())
    }
    if _checksum(arrays) != checksum:
        raise ValueError("its checksum is wrong")
    return arrays


def _read_index(folder: Path) -> tuple[dict[str, jax.ShapeDtypeStruct], int]:
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        shapes = {
            name: jax.ShapeDtypeStruct(shape, np.dtype(dtype))
            for name, dtype, shape in index["arrays"]
        }
        return shapes, index["crc32"]
    except (OSError, KeyError, TypeError) as error:
        raise ValueError(error) from error


def _read_or_set_aside(folder: Path) -> Arrays | None:
    if not is_whole(folder):
        _remove_save(folder)
        return None
    try:
        return read_save(folder)
    except ValueError as error:
        warnings.warn(f"{folder} is damaged, so its work is done again: {error}.", stacklevel=1)
    # Set aside, it cannot count as one of the two saves that are kept.
    aside = folder.with_name(f"{_DAMAGED}{folder.name}")
    while os.path.lexists(aside):
        aside = aside.with_name(f"{_DAMAGED}{aside.name}")
    folder.rename(aside)
    return None


def _remove_save(folder: Path) -> None:
    """Removes what `write_save` wrote, and leaves whatever else is in the folder."""
    if folder.is_symlink():
        return
    # The index goes first, so that half a removal does not look like damage.
    if storage.is_regular_file(folder / _INDEX):
        try:
            _read_index(folder)
        except ValueError:
            return
        (folder / _INDEX).unlink()
    storage.remove_drafts(folder)
    for arrays in [folder / _ARRAYS, *folder.glob(f"{_ARRAYS}.orbax-checkpoint-tmp*")]:
        storage.remove_arrays(arrays)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _checksum(arrays: Arrays) -> int:
    checksum = 0
    for name, array in arrays.items():
        checksum = zlib.crc32(array.tobytes(), zlib.crc32(name.encode(), checksum))
    return checksum
