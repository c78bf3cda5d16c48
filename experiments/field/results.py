"""The field's table of results, and `auto`'s lead in each of its cells."""

import pandas as pd

from experiments.field.contenders import INFORMED, REGIMES, TEACHERS

_CELL = ["part", "kind", "task", "regime"]


def summarise(runs: pd.DataFrame) -> pd.DataFrame:
    cells = runs.groupby([*_CELL, "method"], sort=False)
    summary = cells["accuracy"].agg(mean="mean", sd="std", seeds="count")
    return summary.assign(log_loss=cells["log_loss"].mean()).reset_index()


def leads(summary: pd.DataFrame) -> pd.DataFrame:
    """For each cell, in percent: `auto`, the `best` baseline and its name, and the `lead`."""
    wide = summary.pivot_table("mean", _CELL, "method", sort=False)
    wide = wide.dropna(subset="auto")
    # The teachers are no small student.
    baselines = 100 * wide.drop(columns=["auto", INFORMED, TEACHERS], errors="ignore")
    baselines = baselines.dropna(how="all")
    table = pd.DataFrame(
        {"auto": 100 * wide["auto"], "best": baselines.max(axis=1), "by": baselines.idxmax(axis=1)}
    )
    return table.assign(lead=table["auto"] - table["best"]).reset_index()


def by_regime(table: pd.DataFrame, text: pd.Series) -> pd.DataFrame:
    """`text`, which has an entry for each row of `leads`, with a row a task."""
    wide = table.assign(text=text).pivot(index="task", columns="regime", values="text")
    regimes = list(REGIMES[table["kind"].iloc[0]])
    return wide.reindex(table["task"].unique(), columns=regimes).rename_axis(columns=None)
