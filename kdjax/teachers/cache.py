"""Teachers' answers on disk: an SQLite table from a row's digest to its probabilities.

The digest covers the teacher and the row's dtype, shape, column names and values. Probabilities
are little-endian float32. A change to either needs a new `VERSION`.
"""

import contextlib
import hashlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kdjax import storage
from kdjax.errors import InputError

VERSION = 1

_TABLE = "answers (key BLOB PRIMARY KEY, probs BLOB NOT NULL)"


class Cache:
    """One teacher's part of the cache in `folder`. `identity` is any JSON that tells it apart."""

    def __init__(self, folder: Path, identity: Any):
        self._path, self._identity = storage.local_path(folder) / "answers.sqlite", identity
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

    def keys(self, rows: Any) -> list[bytes]:
        header = [self._identity]
        if isinstance(rows, pd.DataFrame):
            header.append([[str(name), str(dtype)] for name, dtype in rows.dtypes.items()])
            rows = np.asarray(rows.to_records(index=False))
        start = json.dumps(header).encode()
        return [hashlib.sha256(start + _content(row)).digest() for row in rows]

    def get(self, keys: Sequence[bytes]) -> list[np.ndarray | None]:
        with self._transaction() as database:
            query = "SELECT probs FROM answers WHERE key = ?"
            found = [database.execute(query, [key]).fetchone() for key in keys]
        return [None if row is None else np.frombuffer(row[0], "<f4") for row in found]

    def put(self, keys: Sequence[bytes], probs: np.ndarray) -> None:
        """Stores the rows that have an answer. The next run asks again about the others."""
        pairs = zip(keys, probs.astype("<f4"), strict=True)
        answered = [(key, row.tobytes()) for key, row in pairs if row.any()]
        with self._transaction() as database:
            database.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?)", answered)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.closing(sqlite3.connect(self._path, timeout=60)) as database, database:
                yield database
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"Cannot use the cache {self._path}: {error}. Choose another folder."
            ) from None


def _content(row: Any) -> bytes:
    row = np.asarray(row)
    # The bytes of Python objects are addresses, which say nothing of their values.
    values = repr(row.tolist()).encode() if row.dtype.hasobject else row.tobytes()
    return f"{row.dtype.str}{row.shape}".encode() + values
