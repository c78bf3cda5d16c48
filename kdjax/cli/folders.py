"""The folder that `sweep` writes: its table of runs, beside its best student."""

from pathlib import Path

from kdjax.errors import InputError
from kdjax.storage import RUNS, STUDENT


def find_student(folder: Path) -> Path:
    """The student of a sweep's folder, or else the folder itself."""
    if not (folder / RUNS).is_file():
        return folder
    if not (folder / STUDENT).is_dir():
        raise InputError(f"{folder} holds the table of a sweep that chose no student.")
    return folder / STUDENT
