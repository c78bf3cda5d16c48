"""A sweep on disk."""

import os
import warnings
from pathlib import Path

from kdjax.errors import InputError
from kdjax.export import check_destination
from kdjax.folders import CHECKPOINT, PAGE, RUNS, SETTINGS, STUDENT
from kdjax.report import page, settings
from kdjax.report.record import Record
from kdjax.student import Student


def check_folder(path: str | os.PathLike[str]) -> None:
    """Refuses a folder that cannot be written, or that holds files but no earlier sweep."""
    path = Path(path)
    check_destination(path / STUDENT)
    if not (path / RUNS).exists() and {e.name for e in path.glob("[!.]*")} - {CHECKPOINT}:
        raise InputError(f"{path} holds other files and no sweep. Choose a new or empty folder.")
    for file in filter(Path.exists, (path / RUNS, path / SETTINGS, path / PAGE)):
        try:
            file.open("a").close()  # It may be read-only, or locked by a spreadsheet.
        except OSError as error:
            raise InputError(f"Cannot write {file}: {error.strerror}.") from None


def write(path: Path, record: Record, best: Student | None) -> None:
    from kdjax.data.writing import write_csv  # `kdjax.data` loads every reader

    check_folder(path)
    path.mkdir(parents=True, exist_ok=True)
    # What took longest to make goes first.
    write_csv(record.table, path / RUNS)
    if best is not None:
        best.save(path / STUDENT)
    elif (path / STUDENT).exists():
        warnings.warn(f"{path / STUDENT} is still that of an earlier sweep.", stacklevel=3)
    (path / SETTINGS).write_text(settings.dumps(record), encoding="utf-8")
    (path / PAGE).write_text(page.render(record), encoding="utf-8")
