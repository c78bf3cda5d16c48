"""What came of a sweep, whether it has just finished or was reopened."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np
import pandas as pd

from kdjax.errors import DivergedError, InputError
from kdjax.export.description import Description
from kdjax.models.base import Variables
from kdjax.sweeping.plan import Study
from kdjax.sweeping.selection import too_few
from kdjax.sweeping.testing import TestRows
from kdjax.training.runs import Outcome, Run

FATES = ("diverged", "pruned", "stopped")

#: What a student is made of.
Parts = tuple[Description, Variables]


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """A sweep's runs. `SweepResult`, the report and the command line all read this.

    Attributes:
        table: A row a run.
        points: Each setting's values on the grid. None stands for one that it does not have.
        settings: For each run, its place in `points`.
        metric: The column that chooses.
        sign: +1 if more of it is better, and otherwise -1.
        history: Gives the learning curves.
        student: Gives a run's student. Its arrays are shared, or on disk and read-only.
        queries: The rows that each teacher was sent, if that is known.
        outcomes: Each run's. A reopened sweep has none, and no `test` or `plan`.
    """

    table: pd.DataFrame
    points: Sequence[Mapping[str, object]]
    settings: np.ndarray
    metric: str
    sign: int
    history: Callable[[], pd.DataFrame]
    student: Callable[[int], Parts]
    queries: dict[str, int] | None = None
    outcomes: Sequence[Outcome] = ()
    test: TestRows | None = None
    _plan: Study | None = None

    @classmethod
    def of(cls, plan: Study, outcomes: Sequence[Outcome], test: TestRows | None = None) -> Self:
        """A sweep that has just finished. This scores its runs on the `test` rows."""
        table = pd.DataFrame(map(functools.partial(_row, plan), plan.runs, outcomes))
        points = {run.setting: _cells(plan.point(run)) for run in plan.runs}
        return cls(
            table=table.assign(**test.scores(plan, outcomes) if test else {}),
            points=list(points.values()),
            settings=np.array([run.setting for run in plan.runs]),
            metric=plan.options.metric.column,
            sign=plan.options.metric.sign,
            history=functools.partial(_history, outcomes),
            student=functools.partial(_student, plan.runs, outcomes),
            queries=plan.queries.sent,
            outcomes=outcomes,
            test=test,
            _plan=plan,
        )

    @property
    def plan(self) -> Study:
        assert self._plan is not None, "A reopened sweep has no plan."
        return self._plan

    @property
    def run(self) -> Run:
        """The best run, or else the first."""
        return self.plan.runs[self.best or 0]

    @property
    def scores(self) -> list[str]:
        """The columns that score a run."""
        names = (name for name in self.table if name not in self.points[0])
        return [name for name in names if name.startswith(("train_loss", "val_", "test_"))]

    @property
    def fates(self) -> list[str]:
        """The columns that say whether a run ended early."""
        return [name for name in FATES if name in self.table and name not in self.points[0]]

    @property
    def validated(self) -> bool:
        return bool(self.table[self.metric].notna().any())

    @property
    def score(self) -> str:
        """The column of `table` that stands for a run."""
        return self.metric if self.validated else "train_loss"

    @property
    def axes(self) -> pd.DataFrame:
        """Each run's value, as text, on every axis of the grid that has several."""
        points = [{n: "" if v is None else str(v) for n, v in p.items()} for p in self.points]
        axes = pd.DataFrame(points).iloc[self.settings].reset_index(drop=True)
        return axes.loc[:, axes.nunique() > 1]

    @property
    def splits(self) -> np.ndarray:
        """For each run, the number of its split."""
        if "split" not in self.table:
            return np.zeros(len(self.table), int)
        return pd.factorize(self.table["split"], use_na_sentinel=False)[0]

    def summary(self, *, by_split: bool = True) -> pd.DataFrame:
        """A row a setting and split, indexed by its first run."""
        table, splits = self.table, self.splits if by_split else np.zeros_like(self.settings)
        firsts = table.index.to_series().groupby([self.settings, splits]).transform("first")
        scores = table[self.scores].astype(float).mask(table["diverged"], axis="index")
        moments = scores.groupby(firsts).agg(["mean", "std"])
        moments.columns = moments.columns.map("_".join)
        rows = moments.index
        parts = [
            pd.DataFrame([self.points[setting] for setting in self.settings[rows]], rows),
            table.loc[rows, ["split"] if splits.any() else []],
            moments,
            firsts.groupby(firsts).size().rename("runs"),
            table[self.fates].groupby(firsts).sum(),
        ]
        return pd.concat(parts, axis="columns")

    def ranking(self) -> np.ndarray:
        """The settings, best first. Those with a pruned or diverged run come after the others."""
        runs = self.table.groupby(self.settings)
        short = runs[[name for name in self.fates if name != "stopped"]].any().any(axis="columns")
        merit = (self.sign * runs[self.metric].mean()).fillna(-np.inf)
        return np.lexsort((-merit, short, runs["diverged"].all()))

    def best_runs(self) -> list[int]:
        """The runs of the best setting, but for those that diverged."""
        if not (alive := ~self.table["diverged"].to_numpy()).any():
            raise DivergedError("Every run diverged. Try a lower learning rate.")
        stable = ~np.isin(self.settings, self.settings[~alive])
        rivals = set(self.settings[stable if stable.any() else alive])
        if len(rivals) > 1 and not self.validated:
            raise InputError(
                f"There are too few labels to hold some out and choose a setting. {too_few()} "
                "Or choose a run from the table yourself."
            )
        return np.flatnonzero(alive & (self.settings == self.ranking()[0])).tolist()

    @functools.cached_property
    def fault(self) -> InputError | DivergedError | None:
        """Why no run is `best`, if none is."""
        try:
            self.best_runs()
        except (InputError, DivergedError) as error:
            return error
        return None

    @functools.cached_property
    def best(self) -> int | None:
        return None if self.fault else self.best_runs()[0]


def _history(outcomes: Sequence[Outcome]) -> pd.DataFrame:
    curves = [outcome.history for outcome in outcomes]
    runs = np.repeat(np.arange(len(curves)), [len(curve["step"]) for curve in curves])
    columns = {name: np.concatenate([curve[name] for curve in curves]) for name in curves[0]}
    return pd.DataFrame({"run": runs, **columns})


def _student(runs: Sequence[Run], outcomes: Sequence[Outcome], row: int) -> Parts:
    problem, trained = runs[row].problem, outcomes[row].trained
    return Description(trained.model, problem.classes, problem.encoder), trained.variables


def _row(plan: Study, run: Run, outcome: Outcome) -> dict[str, object]:
    options, history, kept = plan.options, outcome.history, outcome.best_check
    scores = (metric.column for metric in options.metric.reported)
    short = history["step"][-1] < outcome.planned_steps
    stopped = short and not (outcome.pruned or outcome.diverged)
    return {
        **_cells(plan.label(run)),
        "steps": history["step"][-1],
        "best_step": history["step"][kept],
        "train_loss": history["train_loss"][-1],
        **{name: np.nan if outcome.diverged else history[name][kept] for name in scores},
        "diverged": outcome.diverged,
        **({"pruned": outcome.pruned} if options.prune else {}),
        **({"stopped": bool(stopped)} if options.patience else {}),
    }


def _cells(values: dict[str, object]) -> dict[str, object]:
    """A model or method is shown on one line."""
    return {
        name: " ".join(repr(value).split()) if dataclasses.is_dataclass(value) else value
        for name, value in values.items()
    }
