"""What the teachers were sent and what they said, on disk before the next row is sent.

It is an SQLite file. Places are little-endian int64, and probabilities little-endian float32. A
change to the tables needs a new `VERSION`.
"""

import contextlib
import sqlite3
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from kdjax.errors import InputError

VERSION = 1

_APPLICATION = int.from_bytes(b"kdjx")
_SCHEMA = f"""
BEGIN;
CREATE TABLE sent (teacher INTEGER PRIMARY KEY, rows INTEGER NOT NULL);
CREATE TABLE answers (teacher INTEGER, part TEXT, places BLOB NOT NULL, probs BLOB NOT NULL);
CREATE TABLE notes (name TEXT PRIMARY KEY, numbers BLOB NOT NULL);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {VERSION};
COMMIT;
"""


class Ledger:
    """The ledger at `path`, in a folder whose lock the caller holds. Threads may share it.

    Teachers are known by their place in the list. The file is made when there is first something
    to write.
    """

    def __init__(self, path: Path):
        self._path, self._lock = path, threading.Lock()

    def sent(self, teacher: int) -> int:
        return sum(n for (n,) in self._read("SELECT rows FROM sent WHERE teacher = ?", teacher))

    def has_counts(self) -> bool:
        return bool(self._read("SELECT 1 FROM sent"))

    def charge(self, teacher: int, rows: int) -> None:
        self._write(
            "INSERT INTO sent VALUES (?, ?) "
            "ON CONFLICT (teacher) DO UPDATE SET rows = rows + excluded.rows",
            teacher,
            rows,
        )

    def answers(self, teacher: int, part: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """What `keep` was given."""
        query = "SELECT places, probs FROM answers WHERE teacher = ? AND part = ?"
        for places, probs in self._read(query, teacher, part):
            places = np.frombuffer(places, "<i8")
            yield places, np.frombuffer(probs, "<f4").reshape(len(places), -1)

    def keep(self, teacher: int, part: str, places: np.ndarray, probs: np.ndarray) -> None:
        """Stores the answers at some `places` among the rows of the question `part`."""
        blobs = places.astype("<i8").tobytes(), probs.astype("<f4").tobytes()
        self._write("INSERT INTO answers VALUES (?, ?, ?, ?)", teacher, part, *blobs)

    def note(self, name: str, decide: Callable[[], np.ndarray]) -> np.ndarray:
        """The whole numbers that `decide` gave, the first time that `name` was noted."""
        for (numbers,) in self._read("SELECT numbers FROM notes WHERE name = ?", name):
            return np.frombuffer(numbers, "<i8")
        numbers = decide()
        self._write("INSERT INTO notes VALUES (?, ?)", name, numbers.astype("<i8").tobytes())
        return numbers

    def remove(self) -> None:
        if self._path.exists():
            self.sent(0)  # It refuses a file that is not a ledger.
            self._path.unlink()

    def _read(self, query: str, *values: object) -> list[tuple]:
        if not self._path.exists():
            return []
        with self._transaction() as database:
            return database.execute(query, values).fetchall()

    def _write(self, statement: str, *values: object) -> None:
        with self._transaction() as database:
            database.execute(statement, values)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        # SQLite's own locks are not needed, and some shared disks have none.
        address = f"{self._path.absolute().as_uri()}?nolock=1"
        try:
            with self._lock, contextlib.closing(sqlite3.connect(address, uri=True)) as database:
                self._check(database)
                with database:
                    yield database
        except sqlite3.Error as error:
            raise InputError(
                f"Cannot use {self._path}, which counts the teachers' queries: {error}."
            ) from None

    def _check(self, database: sqlite3.Connection) -> None:
        names = ("page_count", "application_id", "user_version")
        pages, *form = (database.execute(f"PRAGMA {name}").fetchone()[0] for name in names)
        if not pages:
            database.executescript(_SCHEMA)
        elif form != [_APPLICATION, VERSION]:
            raise sqlite3.DatabaseError("it is not a ledger of this version of kdjax")
