"""Teachers' answers on disk: an SQLite table from a key to a row's probabilities.

A key is a hash of the teacher and the row's digest. Probabilities are little-endian float32. A
second table has notes of what a budget was spent on, as little-endian int64. A change that an
earlier reader would misread needs a new `VERSION`.
"""

import contextlib
import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from kdjax import storage
from kdjax.errors import InputError, warn
from kdjax.problem.frames import is_foreign
from kdjax.problem.rows import RawRows
from kdjax.teachers.digests import as_bytes
from kdjax.teachers.outputs import Names
from kdjax.teachers.teacher import Teacher

VERSION = 1

_WAIT_SECONDS = 60
_TABLE = "answers (key BLOB PRIMARY KEY, probs BLOB NOT NULL)"
_NOTES = "CREATE TABLE IF NOT EXISTS notes (key BLOB PRIMARY KEY, numbers BLOB NOT NULL)"


class Cache:
    """The part of the cache in `folder` that is this teacher's."""

    def __init__(self, folder: Path, teacher: Teacher):
        self._path, self._teacher = storage.local_path(folder) / "answers.sqlite", teacher
        self._is_full = False
        with self._transaction() as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            schema = [sql for (sql,) in database.execute("SELECT sql FROM sqlite_master")]
            if version <= VERSION and schema and f"CREATE TABLE {_TABLE}" not in schema:
                raise InputError(f"{self._path} is not a cache of kdjax. Choose another folder.")
            if version not in (0, VERSION):
                raise InputError(
                    f"{self._path} is a cache of version {version}, and this kdjax reads version "
                    f"{VERSION}. Upgrade kdjax, or choose another folder."
                )
            if not version:
                database.execute(f"CREATE TABLE IF NOT EXISTS {_TABLE}")
                database.execute(f"PRAGMA user_version = {VERSION}")

    def get(self, digests: np.ndarray, classes: Names) -> list[np.ndarray | None]:
        return self._get(self._keys(digests, classes), classes)

    def get_by_layout(self, rows: RawRows, classes: Names) -> list[np.ndarray | None]:
        """What kdjax once filed under a row's exact dtypes and order of columns."""
        if is_foreign(rows):
            return [None] * len(rows)
        header: list[object] = [self._identity(classes)]
        if isinstance(rows, pd.DataFrame):
            header.append([[str(name), str(dtype)] for name, dtype in rows.dtypes.items()])
            rows = np.asarray(rows.to_records(index=False))
        return self._get(_hashes(header, map(as_bytes, rows)), classes)

    def put(self, digests: np.ndarray, classes: Names, probs: np.ndarray) -> None:
        """Stores the rows that have an answer. The next run asks again about the others."""
        pairs = zip(self._keys(digests, classes), probs.astype("<f4"), strict=True)
        self._write("answers", [(key, row.tobytes()) for key, row in pairs if row.any()])

    def noted(self, name: str) -> np.ndarray | None:
        with self._transaction() as database:
            if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'notes'").fetchone():
                query = "SELECT numbers FROM notes WHERE key = ?"
                for (numbers,) in database.execute(query, [self._key_of_note(name)]).fetchall():
                    return np.frombuffer(numbers, "<i8")
        return None

    def note(self, name: str, numbers: np.ndarray) -> None:
        self._write("notes", [(self._key_of_note(name), numbers.astype("<i8").tobytes())])

    def _identity(self, classes: Names) -> list[object]:
        # A stored row means something else once the columns are named or read differently.
        teacher = self._teacher
        return [teacher.name, classes, teacher.outputs, teacher.positive_column]

    def _keys(self, digests: np.ndarray, classes: Names) -> list[bytes]:
        # Columns with no names get their numbers only from the first answer.
        numbered = classes == tuple(range(len(classes or ())))
        return _hashes(self._identity(None if numbered else classes), digests.tolist())

    def _key_of_note(self, name: str) -> bytes:
        return _hashes(self._teacher.name, [name.encode()])[0]

    def _get(self, keys: Sequence[bytes], classes: Names) -> list[np.ndarray | None]:
        with self._transaction() as database:
            query = "SELECT probs FROM answers WHERE key = ?"
            found = [database.execute(query, [key]).fetchone() for key in keys]
        stored = (row and np.frombuffer(row[0], "<f4") for row in found)
        return [p if p is None or len(p) == len(classes or p) else None for p in stored]

    def _write(self, table: str, entries: Sequence[tuple[bytes, bytes]]) -> None:
        """An error here would lose what has been paid for."""
        if self._is_full:
            return
        try:
            with self._transaction() as database:
                database.execute(_NOTES)
                database.executemany(f"INSERT OR REPLACE INTO {table} VALUES (?, ?)", entries)
        except InputError as error:
            self._is_full = True
            warn(f"{error} The work goes on, but new answers are not cached.")

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(self._connect()) as database, database:
                yield database
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"Cannot use the cache {self._path}: {error}. Choose another folder."
            ) from None

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return sqlite3.connect(self._path, timeout=_WAIT_SECONDS)


class ReadOnlyCache(Cache):
    """Forgets what it is given, and makes no file."""

    def _write(self, table: str, entries: Sequence[tuple[bytes, bytes]]) -> None:
        pass

    def _connect(self) -> sqlite3.Connection:
        if self._path.exists() and self._path.stat().st_size:
            address = f"{self._path.absolute().as_uri()}?mode=ro"
            return sqlite3.connect(address, timeout=_WAIT_SECONDS, uri=True)
        empty = sqlite3.connect(":memory:")
        empty.execute(f"CREATE TABLE {_TABLE}")
        return empty


def _hashes(header: object, contents: Iterable[bytes]) -> list[bytes]:
    start = json.dumps(header).encode()
    return [hashlib.sha256(start + content).digest() for content in contents]
