"""A sweep's checkpoint on disk.

    sweep.json       the format's version, and what the sweep is
    answers/         what the teachers said
    finished-N/      the runs that finished a stage since the save before; never rewritten
    running-N/       the runs that were under way; the last two are kept

No save changes what an earlier one wrote, so whatever befalls it, the one before stands.
"""

import contextlib
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from kdjax import storage
from kdjax.checkpoint import parcel
from kdjax.checkpoint.differences import Identity, differences
from kdjax.checkpoint.snapshots import Arrays, Snapshot, pack, unpack
from kdjax.errors import InputError
from kdjax.folders import CHECKPOINT

FORMAT = "kdjax-checkpoint"
VERSION = 1

_MANIFEST, _DRAFT, _LOCK, _ANSWERS = "sweep.json", "draft.json", "lock", "answers"
_SAVE = re.compile(r"(finished|running)-(\d+)")


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keeps other processes out of `out`. The lock ends with its process, however that ends."""
    folder = out / CHECKPOINT
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(
            f"Another process is working in {out}. Wait for it, or choose another folder."
        ) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if not (folder / _MANIFEST).exists():  # A sweep that saved nothing leaves nothing.
                (folder / _LOCK).unlink()
                for path in made:
                    path.rmdir()
        lock.release()


class Checkpoint:
    """The checkpoint in the folder `out`, whose lock the caller holds."""

    def __init__(self, out: Path, identity: Identity):
        """Starts one, or takes up the one that is there if it is of the same sweep."""
        self._out, self._folder = out, out / CHECKPOINT
        self._is_new = not (self._folder / _MANIFEST).exists()
        if self._is_new:
            self._start(identity)
        else:
            self._check(identity)
        self._number = max((number for number, _ in self._saves()), default=0)

    def _start(self, identity: Identity) -> None:
        if any(entry.name not in (_LOCK, _DRAFT) for entry in self._folder.iterdir()):
            raise InputError(
                f"{self._folder} has no {_MANIFEST}. Delete it, or choose another folder."
            )
        text = json.dumps({"format": FORMAT, "version": VERSION, "sweep": identity})
        storage.replace_text(self._folder / _MANIFEST, text, draft=self._folder / _DRAFT)

    def _check(self, identity: Identity) -> None:
        path = self._folder / _MANIFEST
        try:
            document = json.loads(path.read_bytes())
            form, saved = (document["format"], document["version"]), dict(document["sweep"])
        except (ValueError, KeyError, TypeError):
            raise self.refusal(f"its {_MANIFEST} is damaged") from None
        if form != (FORMAT, VERSION):
            raise InputError(f"{path} has the format {form}, which needs a later kdjax.")
        if found := differences(saved, identity):
            raise self.refusal(found)

    def refusal(self, reason: str) -> InputError:
        return InputError(
            f"Cannot carry on from the checkpoint in {self._out}: {reason}. Nothing was changed. "
            f"Choose another folder, or delete {self._folder} to start afresh."
        )

    def read_answers(self) -> Arrays | None:
        return _read(self._folder / _ANSWERS)

    def write_answers(self, answers: Arrays) -> None:
        parcel.write(self._folder / _ANSWERS, answers)

    def read(self) -> Iterator[Snapshot]:
        """Every snapshot that is whole, the oldest first."""
        for _, path in self._saves():
            yield from unpack(_read(path) or {})

    def write(self, kind: str, snapshots: Sequence[Snapshot]) -> None:
        """Adds "finished" or "running" snapshots."""
        self._number += 1
        parcel.write(self._folder / f"{kind}-{self._number:06}", pack(snapshots))
        running = [path for _, path in self._saves() if path.name.startswith("running")]
        for path in running[:-2]:
            parcel.remove(path)

    def finish(self) -> None:
        """Removes what only an unfinished sweep needs."""
        for _, path in self._saves():
            if path.name.startswith("running"):
                parcel.remove(path)

    def abandon(self, *, even_with_saves: bool = False) -> None:
        """Frees the folder for a corrected sweep, if this one began it and saved no training."""
        if even_with_saves or (self._is_new and not self._saves()):
            for path in [*(path for _, path in self._saves()), self._folder / _ANSWERS]:
                parcel.remove(path)
            (self._folder / _MANIFEST).unlink()

    def _saves(self) -> list[tuple[int, Path]]:
        matches = ((_SAVE.fullmatch(path.name), path) for path in self._folder.iterdir())
        return sorted((int(match[2]), path) for match, path in matches if match)


def _read(path: Path) -> Arrays | None:
    if not parcel.was_finished(path):
        parcel.remove(path)
        return None
    try:
        return parcel.read(path)
    except ValueError as error:
        warnings.warn(f"{path} is damaged, so its work is done again: {error}.", stacklevel=1)
    # Set aside, it cannot count as one of the two saves that are kept.
    parcel.remove(aside := path.with_name(f"damaged-{path.name}"))
    path.rename(aside)
    return None
