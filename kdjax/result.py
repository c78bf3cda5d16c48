"""What a sweep returns."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from kdjax.errors import DivergedError, InputError
from kdjax.models.trained import Trained
from kdjax.report import folder as folders
from kdjax.report.record import Label, Plan, Record
from kdjax.student import Student
from kdjax.training.metrics import METRICS
from kdjax.training.runs import Outcome
from kdjax.training.validation import metric_names


class SweepResult:
    """The runs of a sweep.

    Attributes:
        table: A row a run: its settings, `split`, `seed`, the `steps` it took, the `best_step`
            whose weights it kept, its last `train_loss`, the kept weights' `val_accuracy` and
            other scores, and whether it `diverged`.
    """

    def __init__(
        self, plan: Plan, outcomes: Sequence[Outcome], make_student: Callable[[Trained], Student]
    ):
        self._plan, self._outcomes, self._make_student = plan, outcomes, make_student
        self.table = self._table()

    def _table(self) -> pd.DataFrame:
        return pd.DataFrame(map(self._row, self._plan.labels, self._outcomes))

    def _row(self, label: Label, outcome: Outcome) -> dict[str, Any]:
        scores = (f"val_{name}" for name in metric_names(self._plan.metric))
        history, kept = outcome.history, outcome.best_check
        return {
            **{name: _cell(value) for name, value in label.values.items()},
            **({} if label.split is None else {"split": label.split}),
            "seed": label.seed,
            "steps": history["step"][-1],
            "best_step": history["step"][kept],
            "train_loss": history["train_loss"][-1],
            **{name: np.nan if outcome.diverged else history[name][kept] for name in scores},
            "diverged": outcome.diverged,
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

        A setting with a diverged run is chosen only if every setting has one.
        """
        runs = self.table.assign(setting=[label.setting for label in self._plan.labels])
        if runs["diverged"].all():
            raise DivergedError("Every run diverged. Try a lower learning rate.")
        unstable = runs.groupby("setting")["diverged"].transform("any")
        runs = runs[~runs["diverged"] if unstable.all() else ~unstable]
        if runs["setting"].nunique() > 1:
            means = runs.groupby("setting")[f"val_{self._plan.metric}"].mean()
            if means.isna().all():
                raise InputError(
                    "There are too few labels to hold some out and choose a setting: that takes "
                    "five a class, in five or more groups. Give validation data, or choose a run "
                    "from the table yourself."
                )
            runs = runs[runs["setting"] == (METRICS[self._plan.metric].sign * means).idxmax()]
        return int(runs.index[0])

    def student(self, row: Any) -> Student:
        """The student of a row of `table`, given as its index or as the row itself."""
        outcome = self._outcome(row)
        if outcome.diverged:
            raise DivergedError(
                "The run diverged: its loss or weights stopped being finite. Try a lower "
                "learning rate."
            )
        trained = outcome.stages[-1]  # its weights may be on disk, and read-only
        return self._make_student(
            trained._replace(variables=jax.tree.map(np.array, trained.variables))
        )

    def report(self, row: Any = None) -> Any:
        """What a run's method found on the way, if it says; by default for `best_row`."""
        return self._outcome(self.best_row if row is None else row).report

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes `runs.csv`, `settings.json`, `report.html` and the best student, in `student/`.

        The folder must be new, empty or that of an earlier sweep. Where `best` raises, so does
        this, after it has written the three files. Of several hosts, only the first writes.
        """
        if jax.process_index() > 0:
            return
        record = Record(self._plan, self._outcomes, self._table(), best=None)
        try:
            row = self.best_row
        except (InputError, DivergedError) as error:
            folders.write(Path(folder), record._replace(fault=str(error)), None)
            raise
        folders.write(Path(folder), record._replace(best=row), self.student(row))

    def _outcome(self, row: Any) -> Outcome:
        return self._outcomes[
            row.name if isinstance(row, pd.Series) else getattr(row, "Index", row)
        ]


def _cell(value: Any) -> Any:
    """A model or method is shown on one line."""
    return " ".join(repr(value).split()) if dataclasses.is_dataclass(value) else value
