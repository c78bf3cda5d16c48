"""What is known of a finished sweep."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from kdjax.sweeping.plan import Plan
from kdjax.training.runs import Outcome


class Record(NamedTuple):
    """A plan and what came of it. If no run is `best`, `fault` says why."""

    plan: Plan
    outcomes: Sequence[Outcome]
    table: pd.DataFrame
    best: int | None
    fault: str | None = None

    @property
    def validated(self) -> bool:
        return bool(self.table[self.plan.options.metric.column].notna().any())

    @property
    def score(self) -> str:
        """The column of `table` that stands for a run."""
        return self.plan.options.metric.column if self.validated else "train_loss"

    @property
    def axes(self) -> pd.DataFrame:
        """Each run's value, as text, on every axis of the grid that has several."""
        axes = self.table[list(self.plan.point(self.plan.runs[0]))].map(str)
        return axes.loc[:, axes.nunique() > 1]
