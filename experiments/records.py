"""Writing results."""

from collections.abc import Sequence
from pathlib import Path

import jax
import pandas as pd

from experiments.hardware import describe

KEYS = ["table", "dataset", "setting", "method", "metric"]


def update(table: pd.DataFrame, path: Path, keys: Sequence[str]) -> pd.DataFrame:
    """Writes `table` in place of the file's rows with the same `keys`, and keeps the others."""
    if path.exists():
        old = pd.read_csv(path)
        both = pd.concat([old, table], ignore_index=True)
        # The pages list rows in the file's order, so a rerun must not move them.
        place = both.groupby(list(keys), sort=False, dropna=False).ngroup()
        replaced = place.isin(place[len(old) :]) & (both.index < len(old))
        table = both.loc[place[~replaced].sort_values(kind="stable").index].reset_index(drop=True)
    table.to_csv(path, index=False, float_format="%.4f")
    return table


def record_by_devices(table: pd.DataFrame, path: Path, devices: int | None) -> None:
    """Adds a run's accuracy to those on other devices, and prints them side by side."""
    keys = {"hardware": describe(), "devices": devices or jax.local_device_count()}
    table = update(table.assign(**keys), path, list(keys))
    print(table.groupby(list(keys))["accuracy"].agg(["mean", "std", "count"]).round(3))


def summarise(runs: pd.DataFrame, paper: str, extra: Sequence[str] = ()) -> pd.DataFrame:
    """From a `value` for each seed to the published tables' columns."""
    cells = runs.groupby([*KEYS, *extra], sort=False)["value"]
    table = cells.agg(mean="mean", sd="std", seeds="count").reset_index()
    return table.assign(paper=paper)[["paper", *KEYS, "mean", "sd", "seeds", *extra]]


def published(paper: str) -> pd.DataFrame:
    """The paper's own means, as the column `published` beside `KEYS`."""
    wide = pd.read_csv(Path(__file__).parent / paper / "published.csv", comment="#")
    keys = [key for key in KEYS if key != "method"]
    return wide.melt(keys, var_name="method", value_name="published").dropna()
