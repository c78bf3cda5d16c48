"""Stands in for `Queries`, and counts the rows that it would send."""

import functools
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from kdjax.checkpoint.ledger import Block
from kdjax.teachers.account import Account, Question
from kdjax.teachers.answers import Answers
from kdjax.teachers.cache import Cache, ReadOnlyCache
from kdjax.teachers.outputs import Names
from kdjax.teachers.queries import Queries
from kdjax.teachers.teacher import Teacher


class QueryCount(NamedTuple):
    """How many `rows` a teacher would be sent. Unless it is `exact`, that is an upper bound."""

    rows: int = 0
    exact: bool = True

    def __str__(self) -> str:
        return f"{'' if self.exact else 'at most '}{self.rows:,} rows"


class _Account(Account):
    def __init__(self, teacher: Teacher, name: str, number: int, cap: int | None):
        super().__init__(teacher, name, number, cap)
        self.count = QueryCount()
        # For the digest of each row that its cache may have gained, whether that is certain.
        self.would_cache: dict[bytes, bool] = {}

    @functools.cached_property
    def cache(self) -> Cache | None:
        return ReadOnlyCache(self.teacher.cache, self.teacher) if self.teacher.cache else None

    def tally(self, question: Question, classes: Names, repeats: int, most: int | None) -> None:
        """As `ask`, about all of the rows or about the `most` that some answers would choose."""
        if not self.is_live:
            return
        _, keys, left, _, new = self._look_up(question, classes)
        rows = len(new) if most is None else min(most, len(new))
        checks = self.teacher.check_repeatable and not self.sent
        repeats = min(repeats, rows, self.teacher.batch_size) if checks else 0
        # A row that is left unanswered is neither cached nor asked about again.
        answers_all = not self.teacher.skips_missing
        exact = answers_all or not repeats
        if most is not None and 0 < len(left) < len(question.rows):
            exact = False
        if self.cache:
            digests = keys[new].tolist()
            exact = exact and self.would_cache.keys().isdisjoint(digests)
            self.would_cache |= dict.fromkeys(digests, answers_all and most is None)
        self.add(self._charge(rows + repeats), exact=exact)

    def tally_comparison(self, question: Question, classes: Names) -> None:
        """As `change_since_ledger`."""
        if compared := self._to_compare(question):
            self.tally(compared[0], classes, repeats=0, most=None)

    def add(self, rows: int, *, exact: bool) -> None:
        if rows and self.is_live:
            self.count = QueryCount(self.count.rows + rows, self.count.exact and exact)

    def _from_cache(
        self, question: Question, keys: np.ndarray, wanted: np.ndarray, classes: Names
    ) -> Iterator[Block]:
        if self.would_cache:
            gained = np.array([self.would_cache.get(key) for key in keys[wanted].tolist()], bool)
            yield wanted[gained], np.ones((gained.sum(), 1), np.float32)
            wanted = wanted[~gained]
        yield from super()._from_cache(question, keys, wanted, classes)


class Tally(Queries):
    """It calls no teacher, writes to no cache, and holds no answers."""

    _kind_of_account = _Account
    _accounts: list[_Account]  # type: ignore[assignment]

    @property
    def counts(self) -> dict[str, QueryCount]:
        return {account.name: account.count for account in self._accounts}

    def ask(self, question: Question, repeats: int = 0) -> None:
        self.ask_some(question, None, repeats)

    def ask_some(self, question: Question, rows: int | None, repeats: int) -> None:
        """About so many of its `rows`, which only the teachers' answers could choose."""
        for account in self._accounts:
            account.tally(question, self._names(account), repeats, rows)

    def ask_at_most(self, rows: int) -> None:
        for account in self._accounts:
            account.add(rows, exact=False)

    def change_since_ledger(self, question: Question) -> str:
        for account in self._accounts:
            account.tally_comparison(question, self._names(account))
        return ""

    def catch_up(self, other: Self) -> None:
        super().catch_up(other)
        for ours, theirs in zip(self._accounts, other._accounts, strict=True):
            ours.count = max(ours.count, theirs.count)
            if ours.teacher is theirs.teacher:
                ours.would_cache |= theirs.would_cache

    def close(self, rows: int) -> Answers:
        return Answers(np.empty((rows, 0)), (), 0)

    def recall(self, question: Question) -> None:
        pass

    def copy(self, sources: np.ndarray, places: np.ndarray, rows: int) -> None:
        pass
