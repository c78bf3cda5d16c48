"""The folder that `sweep` writes: its table of runs, beside its best student."""

from pathlib import Path

from kdjax.errors import InputError

RUNS = "runs.csv"
STUDENT = "student"


def check_sweep_folder(out: Path) -> None:
    """Refuses a folder that cannot be written, or that holds anything but an earlier sweep."""
    from kdjax.export import check_destination

    check_destination(out / STUDENT)
    if (out / RUNS).exists():
        (out / RUNS).open("a").close()  # It may be read-only, or locked by a spreadsheet.
    elif any(out.glob("[!.]*")):
        raise InputError(f"{out} holds other files and no sweep. Choose a new or empty folder.")


def find_student(folder: Path) -> Path:
    """The student of a sweep's folder, or else the folder itself."""
    if not (folder / RUNS).is_file():
        return folder
    if not (folder / STUDENT).is_dir():
        raise InputError(f"{folder} holds the table of a sweep that chose no student.")
    return folder / STUDENT
