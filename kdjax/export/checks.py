"""An export is written aside, run against its student, and only then put in place."""

import contextlib
import mmap
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kdjax import storage
from kdjax.errors import InputError
from kdjax.export import tensors
from kdjax.export.description import FORMAT, Description

_TOLERANCE = 1e-4
_ROWS = 7
_STEPS = 24
# An ONNX file opens with its IR version and the name of its producer.
_OUR_ONNX = re.compile(rb"\x08.\x12\x05kdjax", re.DOTALL)


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A temporary file that becomes `path` if the block succeeds, and otherwise leaves no trace.

    Only an earlier export is replaced, or an empty file such as `tempfile` makes.
    """
    target = storage.local_path(path).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot export to {path}: give the name of a file.")
    storage.check_writable(target.parent, f"export to {path}")
    with storage.drafting(target) as draft:
        yield draft
        if target.exists() and target.stat().st_size and not _is_export(target):
            raise InputError(
                f"Cannot export to {path}: the file that is there is not an export of kdjax. "
                "Move it, or choose another name."
            )


def _is_export(path: Path) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(FORMAT.encode()) < 0:
            return False
        if _OUR_ONNX.match(content[:16]) or tensors.is_export(path):
            return True
        try:
            jax.export.deserialize(bytearray(content))
        except Exception:  # FlatBuffers fails on other bytes in many ways
            return False
        return True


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
