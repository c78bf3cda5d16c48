"""docs/results/auto.md, from the results of every experiment that includes `auto`."""

from pathlib import Path

import pandas as pd

from experiments import pages
from experiments.dkdhtl.page import gains_over_td
from experiments.field import results as field
from experiments.field.contenders import LINEAR, NONE, TEACHERS
from experiments.options import CHECKOUT
from experiments.ska.page import distinct

_BENCHMARKS = CHECKOUT / "benchmarks" / "results"
_COLUMNS = [
    "auto",
    "auto, no teachers",
    "TC",
    "published TC",
    "labels alone",
    "perfect trust",
    "all labels",
]


def write(results: Path, docs: Path) -> None:
    trials = pd.read_csv(results / "auto.csv")
    trials["text"] = [pages.describe(row) for row in trials.itertuples()]
    scarce = pages.read(results / "dkdhtl.csv", "dkdhtl")
    scarce = scarce[scarce["setting"].str.endswith("labels=5%") & (scarce["metric"] != "agreement")]
    growth = pd.read_csv(_BENCHMARKS / "auto-growth.csv", dtype=str)
    pages.render(
        Path(__file__).with_name("page.md"),
        docs / "auto.md",
        **_field(pd.read_csv(results / "field.csv")),
        **_ska(pages.read(results / "ska.csv", "ska")),
        **{
            name: pages.markdown(pages.wide(trials[trials["table"] == name], "dataset", "method"))
            for name in ("useless", "unseen")
        },
        scarce=pages.markdown(pages.wide(scarce, "metric", "method")),
        gains=gains_over_td(results, "auto"),
        ablation=_ablation(pd.read_csv(_BENCHMARKS / "auto-ablation.csv")),
        growth=pages.markdown(growth, index=False),
    )


def _field(summary: pd.DataFrame) -> dict[str, object]:
    leads = field.leads(summary)
    text = pd.Series([f"{cell.auto:.1f} ({cell.lead:+.1f})" for cell in leads.itertuples()])
    parts = {part: leads[leads["part"] == part] for part in ("set aside", "development")}
    alike = field.leads(summary[summary["method"] != LINEAR])
    overview = {
        name: {
            "cells": str(len(cells)),
            "auto": f"{cells['auto'].mean():.1f}",
            "best baseline": f"{cells['best'].mean():.1f}",
            "mean lead": f"{cells['lead'].mean():+.1f}",
            "median lead": f"{cells['lead'].median():+.1f}",
            "worst lead": f"{cells['lead'].min():+.1f}",
            "cells more than 2 under": str((cells["lead"] < -2).sum()),
        }
        for part in parts
        for name, cells in (
            (f"{part}: the same student", alike[alike["part"] == part]),
            (f"{part}: logistic regression too", parts[part]),
        )
    }
    office = summary[summary["task"].str.startswith("Office") & (summary["regime"] == NONE)]
    office = pages.wide(office, "task", "method", "mean")[[TEACHERS, "uhc", "vote", "auto"]]
    return {
        "hardware": "; ".join(summary["hardware"].unique()),
        "task_count": leads["task"].nunique(),
        "field_summary": pages.markdown(pd.DataFrame(overview).T),
        "set_aside": pages.markdown(field.by_regime(parts["set aside"], text)),
        "development": pages.markdown(field.by_regime(parts["development"], text)),
        "office": _percent(100 * office.rename(columns={TEACHERS: "teacher alone"})),
    }


def _ska(rows: pd.DataFrame) -> dict[str, object]:
    rows = rows.sort_values("table", kind="stable")
    rows["cell"] = "Table " + rows["table"].astype(str) + ", " + rows["dataset"]
    rows["cell"] += " " + rows["setting"]
    cells = 100 * pages.wide(rows, "cell", "method", "mean")
    cells["published TC"] = 100 * pages.wide(rows, "cell", "method", "published")["TC"]
    cells = distinct(cells[_COLUMNS])
    behind = cells["labels alone"] - cells["auto"]
    return {
        "cells": _percent(pd.concat([cells, cells.mean().to_frame("**mean**").T])),
        "count": len(cells),
        "over_tc": (cells["auto"] >= cells[["TC", "published TC"]].max(axis=1)).sum(),
        "behind": "; ".join(f"{cell} ({-gap:.1f})" for cell, gap in behind[behind > 1].items()),
    }


def _ablation(rows: pd.DataFrame) -> str:
    wide = 100 * pages.wide(rows, ["regime", "task"], "without", "accuracy")
    changes = wide.sub(wide.pop("nothing"), axis=0).groupby("regime", sort=False)
    table = changes.agg(lambda change: f"{change.mean():+.1f} ({change.min():+.1f})").T
    return pages.markdown(table.rename_axis(index="without", columns=None))


def _percent(table: pd.DataFrame) -> str:
    return pages.markdown(table.map("{:.1f}".format))
