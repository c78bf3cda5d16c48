"""What a sweep returns."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, SupportsIndex, TypeAlias

import jax
import numpy as np
import pandas as pd

from kdjax.errors import DivergedError, InputError
from kdjax.export.description import Description
from kdjax.report import folder as folders
from kdjax.report.record import Record
from kdjax.student import Student, described_student
from kdjax.sweeping.plan import Plan
from kdjax.sweeping.selection import TOO_FEW
from kdjax.sweeping.testing import TestRows
from kdjax.training.runs import Outcome, Run

#: A row of the table, or its index.
Row: TypeAlias = SupportsIndex | pd.Series | tuple[Any, ...]


class SweepResult:
    """The runs of a sweep.

    Attributes:
        table: A row a run: its settings, `split`, `seed`, the `steps` it took, the `best_step`
            whose weights it kept, its last `train_loss`, the kept weights' `val_accuracy` and
            other scores, and whether it `diverged`. With `prune=` it says whether it was `pruned`,
            and with `patience=` whether it `stopped` early. `test=` adds the `test_*` scores.
    """

    def __init__(self, plan: Plan, outcomes: Sequence[Outcome], test: TestRows | None = None):
        self._plan, self._outcomes, self._test = plan, outcomes, test
        self._runs = pd.DataFrame(map(self._row, plan.runs, outcomes))
        self._runs = self._runs.assign(**test.scores(plan, outcomes) if test else {})
        self.table = self._runs.copy()  # The user may sort or cut it.

    def _row(self, run: Run, outcome: Outcome) -> dict[str, object]:
        options, history, kept = self._plan.options, outcome.history, outcome.best_check
        scores = (metric.column for metric in options.metric.reported)
        short = history["step"][-1] < outcome.planned_steps
        stopped = short and not (outcome.pruned or outcome.diverged)
        return {
            **{name: _cell(value) for name, value in self._plan.label(run).items()},
            "steps": history["step"][-1],
            "best_step": history["step"][kept],
            "train_loss": history["train_loss"][-1],
            **{name: np.nan if outcome.diverged else history[name][kept] for name in scores},
            "diverged": outcome.diverged,
            **({"pruned": outcome.pruned} if options.prune else {}),
            **({"stopped": bool(stopped)} if options.patience else {}),
        }

    @functools.cached_property
    def history(self) -> pd.DataFrame:
        """The learning curves: each `run` (a row of `table`) at each `step` where it reported."""
        curves = [outcome.history for outcome in self._outcomes]
        runs = np.repeat(np.arange(len(curves)), [len(curve["step"]) for curve in curves])
        columns = {name: np.concatenate([curve[name] for curve in curves]) for name in curves[0]}
        return pd.DataFrame({"run": runs, **columns})

    @property
    def best(self) -> Student:
        """The student of `best_row`."""
        return self.student(self.best_row)

    @property
    def best_row(self) -> int:
        """The first run of the setting with the best mean validation score over splits and seeds.

        A setting with a pruned or diverged run is chosen only if every setting has one.
        """
        runs = self._runs.assign(setting=[run.setting for run in self._plan.runs])
        if runs["diverged"].all():
            raise DivergedError("Every run diverged. Try a lower learning rate.")
        runs["short"] = [outcome.diverged or outcome.pruned for outcome in self._outcomes]
        unstable, metric = (
            runs.groupby("setting")["short"].transform("any"),
            self._plan.options.metric,
        )
        runs = runs[~runs["diverged"] if unstable.all() else ~unstable]
        if runs["setting"].nunique() > 1:
            means = runs.groupby("setting")[metric.column].mean()
            if means.isna().all():
                raise InputError(
                    f"There are too few labels to hold some out and choose a setting. {TOO_FEW} "
                    "Or choose a run from the table yourself."
                )
            runs = runs[runs["setting"] == (metric.sign * means).idxmax()]
        return int(runs.index[0])

    def student(self, row: Row) -> Student:
        """The student of a row of `table`, given as its index or as the row itself."""
        run, outcome = self._plan.runs[_number(row)], self._outcomes[_number(row)]
        if outcome.diverged:
            raise DivergedError(
                "The run diverged: its loss or weights stopped being finite. Try a lower "
                "learning rate."
            )
        # Its arrays are shared with other runs, or on disk and read-only.
        variables = jax.tree.map(np.array, outcome.trained.variables)
        described = Description(outcome.trained.model, run.problem.classes, run.problem.encoder)
        return described_student(described, variables)

    def report(self, row: Row | None = None) -> Any:
        """What a run's method found on the way, if it says; by default for `best_row`."""
        return self._outcomes[self.best_row if row is None else _number(row)].report

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes `runs.csv`, `settings.json`, `report.html` and the best student, in `student/`.

        The folder must be new, empty or that of an earlier sweep. Where `best` raises, so does
        this, after it has written the three files. Of several hosts, only the first writes.
        """
        if jax.process_index() > 0:
            return
        record = Record(self._plan, self._outcomes, self._runs, best=None)
        try:
            row = self.best_row
        except (InputError, DivergedError) as error:
            folders.write(Path(folder), record._replace(fault=str(error)), None)
            raise
        folders.write(Path(folder), record._replace(best=row), self.student(row))


def _number(row: Row) -> SupportsIndex:
    if isinstance(row, pd.Series):
        return row.name
    return row[0] if isinstance(row, tuple) else row  # `itertuples` puts the index first


def _cell(value: object) -> object:
    """A model or method is shown on one line."""
    return " ".join(repr(value).split()) if dataclasses.is_dataclass(value) else value
