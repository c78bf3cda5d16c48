"""The checksums in a student's description: its own, and one for each part of the weights.

They are optional, since kdjax 0.1.0 wrote none.
"""

import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kdjax.errors import InputError
from kdjax.export import description

_OWN, _OF_WEIGHTS = "checksum", "weight_checksums"


def dumps(student: description.Description, of_weights: Mapping[str, int], **more: object) -> str:
    more |= {_OF_WEIGHTS: of_weights}
    own = _checksum(json.loads(description.dumps(student, **more)))
    return description.dumps(student, **more, **{_OWN: own})


def check_description(document: object, source: Path) -> None:
    if not isinstance(document, dict) or not document.keys() & {_OWN, _OF_WEIGHTS}:
        return
    if isinstance(version := document.get("version"), int) and version > description.VERSION:
        return  # It is refused as a later format, which may have other checksums.
    if document.get(_OWN, "missing") not in (None, _checksum(document)):
        raise InputError(
            f"The description of the student in {source} is damaged: its checksum is wrong. "
            f'Restore it from a copy or, if you edited it on purpose, set its "{_OWN}" to null.'
        )


def check_weights(
    document: Mapping[str, Any], checksum_of: Callable[[str], int | None], source: Path
) -> None:
    """`checksum_of(name)` gives the checksum of a file or an array, or None if it is missing."""
    for name, expected in document.get(_OF_WEIGHTS, {}).items():
        if (found := checksum_of(name)) != expected:
            fault = "is missing" if found is None else "has changed since it was saved"
            raise InputError(
                f"The weights in {source} are damaged: {name} {fault}. Restore them from a copy."
            )


def _checksum(document: Mapping[str, object]) -> int:
    """Of the values alone, so that the file's line ends and indentation do not matter."""
    rest = {key: value for key, value in document.items() if key != _OWN}
    return zlib.crc32(json.dumps(rest, sort_keys=True).encode())
