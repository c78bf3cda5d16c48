"""docs/auto.md, from the results of every experiment that includes `auto`."""

from pathlib import Path

import pandas as pd

from experiments import pages
from experiments.dkdhtl.page import gains_over_td
from experiments.options import CHECKOUT

_BENCHMARKS = CHECKOUT / "benchmarks" / "results"
_COLUMNS = ["auto", "TC", "published TC", "labels alone", "perfect trust", "all labels"]


def write(results: Path, docs: Path) -> None:
    ska = pages.read(results / "ska.csv", "ska").sort_values("table", kind="stable")
    ska["cell"] = "Table " + ska["table"].astype(str) + ", " + ska["dataset"] + " " + ska["setting"]
    cells = 100 * pages.wide(ska, "cell", "method", "mean")
    cells["published TC"] = 100 * pages.wide(ska, "cell", "method", "published")["TC"]
    cells = cells[_COLUMNS]
    behind = cells["labels alone"] - cells["auto"]
    trials = pd.read_csv(results / "auto.csv")
    trials["text"] = [pages.describe(row) for row in trials.itertuples()]
    ablation = pages.wide(
        pd.read_csv(_BENCHMARKS / "auto-ablation.csv"), "without", "trial", "accuracy"
    )
    scarce = pages.read(results / "dkdhtl.csv", "dkdhtl")
    scarce = scarce[scarce["setting"].str.endswith("labels=5%") & (scarce["metric"] != "agreement")]
    pages.render(
        Path(__file__).with_name("page.md"),
        docs / "auto.md",
        cells=_percent(pd.concat([cells, cells.mean().to_frame("**mean**").T])),
        count=len(cells),
        over_tc=(cells["auto"] >= cells[["TC", "published TC"]].max(axis=1)).sum(),
        behind="; ".join(f"{cell} ({-gap:.1f})" for cell, gap in behind[behind > 1].items()),
        scarce=pages.markdown(pages.wide(scarce, "metric", "method")),
        gains=gains_over_td(results, "auto"),
        useless=pages.markdown(
            pages.wide(trials[trials["table"] == "useless"], "dataset", "method")
        ),
        unseen=pages.markdown(pages.wide(trials[trials["table"] == "unseen"], "dataset", "method")),
        ablation=_percent(100 * ablation),
        growth=pages.markdown(pd.read_csv(_BENCHMARKS / "auto-growth.csv", dtype=str), index=False),
    )


def _percent(table: pd.DataFrame) -> str:
    return pages.markdown(table.map("{:.1f}".format))
