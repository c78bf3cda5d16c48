"""Fills a Markdown template with tables and figures that are computed from results."""

import re
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from experiments import records
from experiments.options import CHECKOUT

NOT_RUN = "Not run."


def render(template: Path, page: Path, **values: Any) -> None:
    source = template.resolve().relative_to(CHECKOUT.resolve()).as_posix()
    text = string.Template(template.read_text(encoding="utf-8")).substitute(values)
    page.write_text(f"<!-- Generated from {source}: edit that. -->\n{text}", encoding="utf-8")


def markdown(table: pd.DataFrame, *, index: bool = True) -> str:
    if table.empty:
        return NOT_RUN
    text = table.fillna("").to_markdown(index=index, disable_numparse=True)
    return re.sub(r"-{4,}", "---", re.sub(r" {2,}", " ", text))  # unpadded, so diffs stay small


def save(figure: Figure, docs: Path, name: str, description: str) -> str:
    """Saves a figure, and returns the Markdown that shows it."""
    figure.savefig(docs / "figures" / f"{name}.png", dpi=110)
    return f"![{description}](figures/{name}.png)"


def read(results: Path, paper: str, stand_ins: Mapping[str, str] | None = None) -> pd.DataFrame:
    """Our rows with the paper's figure beside each, and both as `text`, in percent.

    A data set in `stand_ins` gets the figures of the one that it stands in for.
    """
    table = pd.read_csv(results)
    keys = table[records.KEYS].replace({"dataset": stand_ins or {}})
    table["published"] = keys.merge(records.published(paper), how="left")["published"]
    return table.assign(text=[describe(row) for row in table.itertuples()])


def describe(row: Any) -> str:
    scale, digits = (1, 3) if row.metric == "log_loss" else (100, 1)
    text = f"{scale * row.mean:.{digits}f}"
    if pd.notna(row.sd):
        text += f" ± {scale * row.sd:.{digits}f}"
    published = getattr(row, "published", float("nan"))
    return text if pd.isna(published) else f"{text} ({100 * published:.4g})"


def accuracy(results: Path) -> str:
    """A sentence on a file that has a row a seed."""
    if not results.exists():
        return NOT_RUN
    runs = pd.read_csv(results)
    percent = 100 * runs["accuracy"]
    return (
        f"Test accuracy is {percent.mean():.1f} ± {percent.std():.1f} over {len(runs)} seeds, "
        f"on {runs['hardware'][0]}."
    )


def wide(rows: pd.DataFrame, index: Any, columns: Any, values: str = "text") -> pd.DataFrame:
    """A pivot that keeps the order in which rows and columns first appear."""
    table = rows.pivot_table(values, index, columns, aggfunc="first", sort=False)
    return table.reindex(columns=rows[columns].unique()).rename_axis(columns=None)
