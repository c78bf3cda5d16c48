"""What is known of a finished sweep."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import pandas as pd

from kdjax.sweeping.grid import Setting
from kdjax.training.runs import Outcome, Run
from kdjax.training.stage import Data


class Label(NamedTuple):
    """How the table names a run. `setting` is an index into the plan's."""

    setting: int
    values: dict[str, Any]
    split: Hashable
    seed: int


class Plan(NamedTuple):
    """What a sweep set out to do. `options` are those that all of its runs share."""

    data: Data
    settings: Sequence[Setting]
    runs: Sequence[Run]
    labels: Sequence[Label]
    metric: str
    options: dict[str, Any]


class Record(NamedTuple):
    """A plan and what came of it. If no run is `best`, `fault` says why."""

    plan: Plan
    outcomes: Sequence[Outcome]
    table: pd.DataFrame
    best: int | None
    fault: str | None = None

    @property
    def validated(self) -> bool:
        return bool(self.table[f"val_{self.plan.metric}"].notna().any())

    @property
    def score(self) -> str:
        """The column of `table` that stands for a run."""
        return f"val_{self.plan.metric}" if self.validated else "train_loss"

    @property
    def axes(self) -> pd.DataFrame:
        """Each run's value, as text, on every axis of the grid that has several."""
        axes = self.table[list(self.plan.labels[0].values)].map(str)
        return axes.loc[:, axes.nunique() > 1]
