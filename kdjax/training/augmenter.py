"""Augments each batch once, and asks the teachers about it once, for all the runs that take it."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

import jax
import numpy as np

from kdjax.augment import Pipeline
from kdjax.checkpoint.spill import Spill
from kdjax.problem.rows import RawRows
from kdjax.teachers.answers import Answers

_MOST_KEPT_BYTES = 2**31  # of rows, in temporary files


class Request(NamedTuple):
    """A batch, by the indices of its `rows`, at a `step` of a stage, whose `key` is from `seed`."""

    seed: int
    key: int
    step: int
    rows: np.ndarray
    pipeline: Pipeline | None


class OnHost(NamedTuple):
    """The host's part in augmentation.

    Attributes:
        change: Gives the changed rows as a teacher takes them and, if it `changes_rows`, as the
            encoder reads them.
        ask: Gives the answers about changed rows, given the indices of those they were made from.
        changes_rows: False if the device does, and the host does so only to ask a teacher.
    """

    change: Callable[[Request], tuple[RawRows, np.ndarray | None]]
    ask: Callable[[np.ndarray, RawRows], Answers] | None
    changes_rows: bool


class Kept(NamedTuple):
    """A changed batch. Without room for its `values`, it is remade, and known by its checksum."""

    values: np.ndarray | None
    checksum: int | None
    answers: Answers | None


class Augmenter:
    """Keeps a seed's batches while runs of that seed have yet to come to them."""

    def __init__(self, on_host: OnHost):
        self._on_host = on_host
        self._spill = Spill()
        self._kept: dict[int, dict[Hashable, Kept]] = defaultdict(dict)
        self._kept_bytes: dict[int, int] = defaultdict(int)

    def batch(
        self, request: Request, asks: bool, *, keeps: bool
    ) -> tuple[np.ndarray | None, Answers | None]:
        """The rows' values, if the host changes them, and new answers, if the stage `asks`."""
        change, ask, changes_rows = self._on_host
        ask = ask if asks else None
        seed, index = request.seed, request.rows
        key = (request.key, request.step, index.tobytes(), _known_by(request.pipeline))
        kept = self._kept[seed].get(key)
        has_rows = kept and (kept.values is not None or not changes_rows)
        if kept and has_rows and (ask is None or kept.answers is not None):
            return kept.values, kept.answers if ask else None

        rows, values = change(request)
        # An `augment` that draws from another generator gives other rows each time.
        if ask and kept and kept.answers is not None and kept.checksum == _checksum(values):
            return values, kept.answers
        answers = ask(index, rows) if ask else None
        if keeps and (ask or not kept):
            self._keep(seed, key, values, answers)
        return values, answers

    def keep_only(self, seeds: Collection[int]) -> None:
        for seed in self._kept.keys() - seeds:
            del self._kept[seed]
            self._kept_bytes.pop(seed, 0)

    def close(self) -> None:
        self._kept.clear()
        self._spill.close()

    def _keep(
        self, seed: int, key: Hashable, values: np.ndarray | None, answers: Answers | None
    ) -> None:
        answers = jax.tree.map(self._spill.put, answers)
        room = _MOST_KEPT_BYTES - sum(self._kept_bytes.values())
        if values is not None and values.nbytes <= room:
            self._kept_bytes[seed] += values.nbytes
            self._kept[seed][key] = Kept(self._spill.put(values), None, answers)
        elif answers is not None:
            self._kept[seed][key] = Kept(None, _checksum(values), answers)


def _known_by(pipeline: Pipeline | None) -> Hashable:
    numbers, structure = jax.tree.flatten(pipeline)
    return structure, *map(float, numbers)


def _checksum(values: np.ndarray | None) -> int | None:
    return None if values is None else zlib.crc32(np.ascontiguousarray(values).data)
