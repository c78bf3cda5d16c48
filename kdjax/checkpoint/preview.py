"""A journal that shows a checkpoint's ledger, and changes nothing on disk."""

import contextlib
import os
from pathlib import Path

import numpy as np

from kdjax import storage
from kdjax.checkpoint import store
from kdjax.checkpoint.differences import Sweep
from kdjax.checkpoint.hosts import Hosts
from kdjax.checkpoint.journal import Journal
from kdjax.checkpoint.ledger import Ledger


class Preview(Journal):
    """Of this host alone. It refuses a folder that has another sweep, as `Journal.open` would."""

    def __init__(self, folder: str | os.PathLike[str] | None, sweep: Sweep):
        super().__init__(Hosts(0, 1, ""), saves=False)
        out = None if folder is None else storage.local_path(folder)
        if out is not None and (out / storage.CHECKPOINT / store._MANIFEST).exists():
            self._checkpoint = _Checkpoint(out, sweep)
            self.version = store.Version(self._checkpoint.version)


class _Checkpoint(store.Checkpoint):
    def __init__(self, out: Path, sweep: Sweep):
        self._out, self._folder = out, out / storage.CHECKPOINT
        self.ledger = _Ledger(self._folder / store._LEDGER)
        self.version, self._sweeps = self._read_manifest()
        self._stored_numbers(sweep)

    def take_up_answers(self, rows: np.ndarray) -> None:
        """What the sweep would set aside as damaged is passed over."""
        if not self.ledger.is_sound():
            self.ledger.path = Path(os.devnull)
        for folder in self._answers():
            with contextlib.suppress(ValueError):
                self._include(store.read_save(folder), rows)


class _Ledger(Ledger):
    def __init__(self, path: Path):
        super().__init__(path)
        self._is_full = True  # so it takes nothing more
