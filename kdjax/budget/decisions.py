"""What a budget decides, it decides once: on the first host, in the first attempt.

Each decision is an array of whole numbers. The ledger notes it, so that a sweep that is resumed
pays for nothing twice. The teachers' caches note some too, so that a repeated call is free.
"""

import functools
import hashlib
from collections.abc import Callable

import numpy as np

from kdjax.checkpoint.journal import Journal
from kdjax.sweeping.plan import Plan

Decide = Callable[[], np.ndarray]


class Decisions:
    """Every host makes the same calls, in the same order.

    Attributes:
        by_first_rules: Whether the ledger was begun by a release that bought equal rows twice and
            knew nothing of the caches. Its entries make sense only under those rules.
    """

    def __init__(self, plan: Plan, journal: Journal):
        self.hosts, self._plan, self._journal = journal.hosts, plan, journal
        ledger = journal.ledger
        begun = ledger is not None and ledger.noted("shares") is not None
        self.by_first_rules = bool(self.once("first rules", lambda: np.array([int(begun)]))[0])

    def once(self, name: str, decide: Decide) -> np.ndarray:
        message = {"numbers": self._noted(name, decide)} if self.hosts.leads else None
        return self.hosts.broadcast(message)["numbers"]

    def for_good(self, name: str, decide: Decide, context: object = None) -> np.ndarray:
        """As `once`, and alike in any call with these rows, caches, seed, budget and `context`."""

        def through_caches() -> np.ndarray:
            topic = self._topic_of(name, context)
            if (numbers := self.recalled(topic)) is None:
                self.remember(topic, numbers := decide())
            return numbers

        return self.once(name, through_caches if self._plan.queries.caches else decide)

    def is_made(self, name: str, context: object = None) -> bool:
        """Whether `for_good` would find it noted."""
        if self._journal.ledger and self._journal.ledger.noted(name) is not None:
            return True
        caches = self._plan.queries.caches
        return bool(caches) and self.recalled(self._topic_of(name, context)) is not None

    def recalled(self, topic: str) -> np.ndarray | None:
        notes = (cache.noted(topic) for cache in self._plan.queries.caches)
        return next((numbers for numbers in notes if numbers is not None), None)

    def remember(self, topic: str, numbers: np.ndarray) -> None:
        for cache in self._plan.queries.caches:
            cache.note(topic, numbers)

    def confirm(self, name: str, checksum: int, otherwise: str) -> None:
        """Refuses a ledger that was spent on other rows than those with this `checksum`."""
        if self._noted(name, lambda: np.array([checksum]))[0] != checksum:
            raise self._journal.refusal(
                f"it has counted the teachers' queries, and they were spent on other rows. "
                f"{otherwise}"
            )

    @functools.cached_property
    def digests(self) -> np.ndarray:
        """One for each of the plan's `wanted_rows`."""
        questions = self._plan.questions(self._plan.wanted_rows)
        return np.concatenate([self._plan.queries.digests(question) for question in questions])

    @functools.cached_property
    def _topic(self) -> str:
        plan = self._plan
        facts = repr((plan.teacher_names, min(plan.seeds), plan.budget and plan.budget.queries))
        rows = (self.digests, plan.wanted_rows, plan.dataset.training_rows)
        return hashlib.sha256(
            b"".join([facts.encode(), *map(np.ndarray.tobytes, rows)])
        ).hexdigest()

    def _topic_of(self, name: str, context: object) -> str:
        return f"{self._topic} {name} {context}"

    def _noted(self, name: str, decide: Decide) -> np.ndarray:
        ledger = self._journal.ledger
        return ledger.note(name, decide) if ledger else decide()
