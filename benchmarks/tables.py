"""The measured figures, from which the pages are written."""

from pathlib import Path

import pandas as pd

from experiments.hardware import describe

FOLDER = Path(__file__).parent / "results"


def read(name: str) -> pd.DataFrame | None:
    return pd.read_csv(path) if (path := FOLDER / f"{name}.csv").exists() else None


def write(name: str, table: pd.DataFrame) -> None:
    """Adds the hardware, and prints the table too."""
    table.assign(hardware=describe()).to_csv(
        FOLDER / f"{name}.csv", index=False, float_format="%.4g"
    )
    print(table.to_string())
