"""Writes the results, and the page that is made from them."""

import argparse

import pandas as pd

from experiments import records
from experiments.ska import page


def publish(runs: pd.DataFrame, options: argparse.Namespace) -> None:
    """`runs` has a row for each cell, method and seed. Other data sets' results are kept."""
    suffix = "_full" if options.full else ""
    summary = records.summarise(runs.assign(metric="accuracy", value=runs["accuracy"]), "ska")
    in_figure = summary["table"].map(lambda table: isinstance(table, str))
    # Cells that share a sweep count its time once.
    costs = runs.dropna(subset="sweep").drop_duplicates(["sweep", "ratio", "seed"])
    costs = costs.groupby(["dataset", "hardware"], as_index=False)["cpu_seconds"].sum().round()
    chosen = runs.dropna(subset="chosen").drop_duplicates(["table", "dataset", "setting", "method"])
    files = {
        "": summary[~in_figure],
        "_figures": summary[in_figure],
        "_time": costs,
        "_settings": chosen[["table", "dataset", "setting", "method", "chosen"]],
    }
    for name, table in files.items():
        records.update(table, options.results / f"ska{suffix}{name}.csv", ["dataset"])
    page.write(options.results, options.docs, f"ska{suffix}")
