"""Augments each batch once, and asks the teachers about it once, for all the runs that take it."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

import jax
import numpy as np

from kdjax.checkpoint.spill import Spill
from kdjax.problem.rows import RawRows
from kdjax.teachers.answers import Answers

_MOST_KEPT_BYTES = 2**31  # of rows, in temporary files


class Transform(NamedTuple):
    """The user's augmentation. Both functions take the indices of a batch's rows first.

    Attributes:
        change: Gives the changed rows, as a teacher takes them and as the encoder reads them.
        ask: Gives the teachers' answers about the changed rows, if any method needs them.
    """

    change: Callable[[np.ndarray, np.random.Generator], tuple[RawRows, np.ndarray]]
    ask: Callable[[np.ndarray, RawRows], Answers] | None


class Request(NamedTuple):
    """A batch of the rows `index`, at a `step` of a stage, whose `key` comes from `seed`."""

    seed: int
    key: int
    step: int
    index: np.ndarray


class Kept(NamedTuple):
    """A changed batch. Without room for its `values`, it is remade, and known by its checksum."""

    values: np.ndarray | None
    checksum: int | None
    answers: Answers | None


class Augmenter:
    """Keeps a seed's batches while runs of that seed have yet to come to them."""

    def __init__(self, transform: Transform):
        self._transform = transform
        self._spill = Spill()
        self._kept: dict[int, dict[Hashable, Kept]] = defaultdict(dict)
        self._kept_bytes: dict[int, int] = defaultdict(int)

    def batch(
        self, request: Request, asks: bool, *, keeps: bool
    ) -> tuple[np.ndarray, Answers | None]:
        """The changed rows' values and, if the stage `asks`, the answers about them."""
        ask = self._transform.ask if asks else None
        seed, index = request.seed, request.index
        key = (request.key, request.step, index.tobytes())
        kept = self._kept[seed].get(key)
        if kept and kept.values is not None and (ask is None or kept.answers is not None):
            return kept.values, kept.answers if ask else None

        rng = np.random.default_rng([request.key, request.step])
        rows, values = self._transform.change(index, rng)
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

    def _keep(self, seed: int, key: Hashable, values: np.ndarray, answers: Answers | None) -> None:
        answers = jax.tree.map(self._spill.put, answers)
        if sum(self._kept_bytes.values()) + values.nbytes <= _MOST_KEPT_BYTES:
            self._kept_bytes[seed] += values.nbytes
            self._kept[seed][key] = Kept(self._spill.put(values), None, answers)
        elif answers is not None:
            self._kept[seed][key] = Kept(None, _checksum(values), answers)


def _checksum(values: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(values).data)
