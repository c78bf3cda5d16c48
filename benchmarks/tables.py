"""The measured figures, from which the pages are written."""

import re
from pathlib import Path

import pandas as pd

from experiments.hardware import describe
from experiments.options import CHECKOUT

FOLDER = Path(__file__).parent / "results"


def read(name: str) -> pd.DataFrame | None:
    return pd.read_csv(path) if (path := FOLDER / f"{name}.csv").exists() else None


def write(name: str, table: pd.DataFrame) -> None:
    """Adds the hardware, and prints the table too."""
    table.assign(hardware=describe()).to_csv(
        FOLDER / f"{name}.csv", index=False, float_format="%.4g"
    )
    print(table.to_string())


def insert(page: str, script: str, text: str, part: str = "") -> None:
    """Puts `text` between the marks that `script`, or a `part` of it, has in a page of results."""
    path = CHECKOUT / "docs/results" / page
    command = f"{script}.py --only {part}" if part else f"{script}.py"
    between = rf"(<!-- Written by benchmarks/{command} -->\n).*?(<!-- End -->)"
    old = path.read_text(encoding="utf-8")
    new = re.sub(between, lambda found: f"{found[1]}{text}\n{found[2]}", old, flags=re.S)
    path.write_text(new, encoding="utf-8")
