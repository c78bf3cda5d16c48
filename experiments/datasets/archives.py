"""Read files from a folder or an archive alike.

Archives are read in memory and never unpacked, so no member's name can decide where we write.
"""

import io
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from kdjax.errors import InputError

_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError)


def read_files(source: Path, *patterns: str) -> dict[PurePosixPath, bytes]:
    """The files in a folder, tar or zip whose paths end in one of the glob `patterns`, sorted."""

    def wanted(name: str) -> bool:
        path = PurePosixPath(name)
        # macOS leaves a hidden "._" twin beside each file that it archives.
        return not path.name.startswith(".") and any(map(path.match, patterns))

    if source.is_dir():
        files = _from_folder(source, wanted)
    elif source.suffix == ".zip":
        files = _from_zip(source, wanted)
    else:
        files = _from_tar(source, wanted)
    try:
        found = {PurePosixPath(name): content for name, content in files}
    except _DAMAGE as error:
        raise InputError(f"{source} is damaged: delete it and get it again.") from error
    if not found:
        raise InputError(f"{source} holds no {' or '.join(patterns)}.")
    return dict(sorted(found.items()))


def read_file(source: Path, pattern: str) -> bytes:
    """The one file in a folder, tar or zip whose path ends in `pattern`."""
    files = read_files(source, pattern)
    if len(files) > 1:
        raise InputError(f"{source} holds {len(files)} files named {pattern}; expected one.")
    return files.popitem()[1]


def _from_folder(folder: Path, wanted: Callable[[str], bool]) -> Iterator[tuple[str, bytes]]:
    # `rglob` would skip linked folders, and people do link large data into place.
    for parent, _, names in os.walk(folder, followlinks=True):
        for path in (Path(parent, name) for name in names):
            if wanted(path.as_posix()):
                yield path.relative_to(folder).as_posix(), path.read_bytes()


def _from_tar(path: Path, wanted: Callable[[str], bool]) -> Iterator[tuple[str, bytes]]:
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isfile() and wanted(member.name) and (file := archive.extractfile(member)):
                yield member.name, file.read()


def _from_zip(
    file: Path | io.BytesIO, wanted: Callable[[str], bool]
) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if wanted(name):
                yield name, archive.read(name)
            elif name.endswith(".zip") and isinstance(file, Path):  # A zip may wrap a zip, once.
                yield from _from_zip(io.BytesIO(archive.read(name)), wanted)
