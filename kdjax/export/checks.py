"""An export is written aside, run against its student, and only then put in place."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kdjax.errors import InputError
from kdjax.export.description import Description

_TOLERANCE = 1e-4
_ROWS = 7
_STEPS = 24


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A temporary file that becomes `path` if the block succeeds, and otherwise leaves no trace."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot export to {path}: give the name of a file.")
    folder = next(place for place in target.parents if place.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot export to {path}: {folder} is not a writable folder.")
    with tempfile.TemporaryDirectory(prefix=".kdjax-", dir=folder) as scratch:
        yield (draft := Path(scratch) / "draft")
        with draft.open("ab") as file:
            os.fsync(file.fileno())
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(target)


def trial_rows(student: Description) -> tuple[Any, dict[str, np.ndarray]]:
    """Random rows on the scale of the data, as the student and as an export take them.

    They have gaps and unequal lengths if the student allows those.
    """
    rng, (mean, deviation) = np.random.default_rng(0), student.scaling
    shape = (_ROWS, *(size or _STEPS for size in student.input_shape))
    x = (mean + deviation * rng.normal(size=shape)).astype(np.float32)
    lengths = np.full(_ROWS, shape[1], np.int32)
    if student.ragged:
        lengths = np.linspace(1, _STEPS, _ROWS).astype(np.int32)
    if student.fill:
        gaps = rng.random(shape) < 0.3
        gaps[np.arange(_ROWS), lengths // 2] = False
        x[gaps] = np.nan
    if not student.ragged:
        return x, {"x": x}
    return [row[:n] for row, n in zip(x, lengths, strict=True)], {"x": x, "lengths": lengths}


def check_same(exported: np.ndarray, expected: np.ndarray) -> None:
    difference = np.abs(exported - expected).max()
    if not difference <= _TOLERANCE:
        raise InputError(
            f"The export's probabilities differ from the student's by {difference:.2g}, where "
            f"{_TOLERANCE:g} is allowed, so nothing was written. Try another format."
        )
