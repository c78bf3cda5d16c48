"""The scores of a sweep's runs, and what follows from them alone."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from kdjax.errors import DivergedError, InputError
from kdjax.sweeping.selection import TOO_FEW

FATES = ("diverged", "pruned", "stopped")


class Scoreboard(NamedTuple):
    """A sweep's table, and how to read it.

    Attributes:
        table: A row a run.
        points: Each setting's values on the grid. None stands for one that it does not have.
        settings: For each run, its place in `points`.
        metric: The column that chooses.
        sign: +1 if more of it is better, and otherwise -1.
    """

    table: pd.DataFrame
    points: Sequence[Mapping[str, object]]
    settings: np.ndarray
    metric: str
    sign: int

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
        if len(rivals) > 1 and self.table[self.metric].isna().all():
            raise InputError(
                f"There are too few labels to hold some out and choose a setting. {TOO_FEW} "
                "Or choose a run from the table yourself."
            )
        return np.flatnonzero(alive & (self.settings == self.ranking()[0])).tolist()
