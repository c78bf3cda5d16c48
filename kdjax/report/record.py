"""What is known of a sweep that has just finished."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

from kdjax.export.description import Description
from kdjax.models.base import Variables
from kdjax.report.scoreboard import Scoreboard
from kdjax.sweeping.plan import Plan
from kdjax.sweeping.testing import TestRows
from kdjax.training.runs import Outcome, Run


class Record(NamedTuple):
    """A plan and what came of it. If no run is `best`, `fault` says why."""

    plan: Plan
    outcomes: Sequence[Outcome]
    board: Scoreboard
    test: TestRows | None
    best: int | None = None
    fault: str | None = None

    @property
    def table(self) -> pd.DataFrame:
        return self.board.table

    @property
    def run(self) -> Run:
        """The best run, or else the first."""
        return self.plan.runs[self.best or 0]

    @property
    def validated(self) -> bool:
        return bool(self.table[self.board.metric].notna().any())

    @property
    def score(self) -> str:
        """The column of `table` that stands for a run."""
        return self.board.metric if self.validated else "train_loss"

    @property
    def axes(self) -> pd.DataFrame:
        """Each run's value, as text, on every axis of the grid that has several."""
        points = [{n: "" if v is None else str(v) for n, v in p.items()} for p in self.board.points]
        axes = pd.DataFrame(points).iloc[self.board.settings].reset_index(drop=True)
        return axes.loc[:, axes.nunique() > 1]

    def history(self) -> pd.DataFrame:
        curves = [outcome.history for outcome in self.outcomes]
        runs = np.repeat(np.arange(len(curves)), [len(curve["step"]) for curve in curves])
        columns = {name: np.concatenate([curve[name] for curve in curves]) for name in curves[0]}
        return pd.DataFrame({"run": runs, **columns})

    def student(self, row: int) -> tuple[Description, Variables]:
        """Its arrays are shared with other runs, or on disk and read-only."""
        problem, trained = self.plan.runs[row].problem, self.outcomes[row].trained
        return Description(trained.model, problem.classes, problem.encoder), trained.variables

    def parameters(self, row: int) -> int:
        return sum(x.size for x in jax.tree.leaves(self.outcomes[row].trained.variables["params"]))
