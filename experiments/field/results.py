"""The field's table of results, and `auto`'s lead in each of its cells."""

import pandas as pd

from experiments.field.contenders import REGIMES, TEACHERS


def summarise(runs: pd.DataFrame) -> pd.DataFrame:
    cells = runs.groupby(["part", "task", "regime", "method"], sort=False)["accuracy"]
    return cells.agg(mean="mean", sd="std", seeds="count").reset_index()


def leads(summary: pd.DataFrame) -> pd.DataFrame:
    """For each cell, in percent: `auto`, the `best` baseline and its name, and the `lead`."""
    wide = summary.pivot_table("mean", ["part", "task", "regime"], "method", sort=False)
    baselines = 100 * wide.drop(columns=["auto", TEACHERS])  # the teachers are no small student
    table = pd.DataFrame(
        {"auto": 100 * wide["auto"], "best": baselines.max(axis=1), "by": baselines.idxmax(axis=1)}
    )
    return table.assign(lead=table["auto"] - table["best"]).reset_index()


def by_regime(table: pd.DataFrame, text: pd.Series) -> pd.DataFrame:
    """`text`, which has an entry for each row of `leads`, with a row a task."""
    wide = table.assign(text=text).pivot(index="task", columns="regime", values="text")
    return wide.reindex(table["task"].unique(), columns=list(REGIMES)).rename_axis(columns=None)
