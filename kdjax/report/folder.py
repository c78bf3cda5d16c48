"""A sweep on disk."""

import json
import os
import re
from pathlib import Path

from kdjax import storage
from kdjax.data.writing import write_csv
from kdjax.errors import InputError, warn
from kdjax.export import check_destination
from kdjax.report import archive, page, settings
from kdjax.storage import ARCHIVE, CHECKPOINT, PAGE, RUNS, SETTINGS, STUDENT, SWEEP_FORMAT
from kdjax.student import Student
from kdjax.sweeping.record import Record

_RUNS_CHECKSUM = "runs_checksum"
# kdjax 0.1.0 kept no checksum, so its table is known by its header.
_OLD_HEADER = re.compile(
    rb"method,(.*,)?seed,(steps,)?best_step,train_loss,(val_\w+,)+diverged\r?\n"
)
_PAGE = re.compile(rb"<!doctype html>\s+<html.{,200}<title>kdjax sweep</title>.*</html>\s*", re.S)


def check_folder(path: str | os.PathLike[str]) -> None:
    """Refuses a folder that cannot be written, or in which a sweep would harm other files."""
    path = storage.local_path(path)
    storage.check_writable(path, f"save a sweep in {path}")
    files = list(filter(os.path.lexists, (path / name for name in (SETTINGS, RUNS, PAGE, ARCHIVE))))
    foreign = [file for file in files if not _is_ours(file)]
    if (path / STUDENT).is_symlink():
        foreign.append(path / STUDENT)
    if foreign:
        raise InputError(
            f"{path} holds other files that a sweep would replace: kdjax did not write "
            f"{foreign[0].name}, or it has been changed since. Move it, or choose another folder."
        )
    if not files and {e.name for e in path.glob("[!.]*")} - {CHECKPOINT}:
        raise InputError(f"{path} holds other files and no sweep. Choose a new or empty folder.")
    check_destination(path / STUDENT)
    for file in files:
        try:
            file.open("a").close()  # It may be read-only, or locked by a spreadsheet.
        except OSError as error:
            raise InputError(f"Cannot write {file}: {error.strerror}.") from None


def _is_ours(file: Path) -> bool:
    if not storage.is_regular_file(file):
        return False
    if file.name == PAGE:
        return bool(_PAGE.fullmatch(file.read_bytes()))
    if file.name == ARCHIVE:
        return archive.is_ours(file)
    document = storage.own_document(file.with_name(SETTINGS), SWEEP_FORMAT)
    if file.name == SETTINGS:
        return document is not None
    if document and _RUNS_CHECKSUM in document:
        return storage.file_checksum(file) == document[_RUNS_CHECKSUM]
    with file.open("rb") as table:
        return bool(_OLD_HEADER.fullmatch(table.readline(2**16)))


def write(path: Path, record: Record, best: Student | None) -> None:
    check_folder(path)
    path.mkdir(parents=True, exist_ok=True)
    storage.remove_drafts(path)
    archive.write(path / ARCHIVE, record)
    # The old table goes, then the settings arrive, then the new table: wherever a kill falls, the
    # table that is there has the checksum that the settings give.
    with storage.drafting(path / RUNS) as runs, storage.drafting(path / SETTINGS) as draft:
        write_csv(record.table, runs)
        document = json.loads(settings.dumps(record))
        document[_RUNS_CHECKSUM] = storage.file_checksum(runs)
        draft.write_text(json.dumps(document, indent=1, ensure_ascii=False) + "\n", "utf-8")
        (path / RUNS).unlink(missing_ok=True)
    if best is not None:
        best.save(path / STUDENT)
    elif (path / STUDENT).exists():
        warn(f"{path / STUDENT} is still that of an earlier sweep.")
    storage.write_text(path / PAGE, page.render(record))
