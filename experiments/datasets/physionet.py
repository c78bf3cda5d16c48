"""In-hospital mortality, from the open stays of the PhysioNet/CinC Challenge 2012."""

import io

import numpy as np
import pandas as pd

from experiments.datasets.archives import read_files
from experiments.datasets.cache import cached
from experiments.datasets.lookup import find
from experiments.datasets.stays import Channel, Stays, describe_columns, discretise
from kdjax.errors import InputError

PHYSIONET_URL = "https://physionet.org/files/challenge-2012/1.0.0"
CARDIAC_SURGERY_RECOVERY = 2

# Each parameter's normal value, then the least and the most that we believe. The normal values
# are the MIMIC-III benchmark's where it has one, and else typical of a healthy adult. The ranges
# are wide: they drop -1 for "unknown", 0 from a detached sensor, and slips such as a pH of 735.
PARAMETERS = {
    "Age": (65, 10, 120),
    "Gender": (0.5, 0, 1),
    "Height": (170, 100, 250),
    "Weight": (81, 20, 350),
    "Albumin": (4, 0.5, 10),
    "ALP": (80, 1, 5000),
    "ALT": (25, 1, 20000),
    "AST": (25, 1, 40000),
    "Bilirubin": (0.7, 0, 100),
    "BUN": (15, 1, 300),
    "Cholesterol": (180, 10, 1000),
    "Creatinine": (1, 0.1, 30),
    "DiasABP": (59, 5, 250),
    "FiO2": (0.21, 0.21, 1),
    "GCS": (15, 3, 15),
    "Glucose": (128, 5, 2000),
    "HCO3": (24, 2, 60),
    "HCT": (40, 5, 75),
    "HR": (86, 10, 300),
    "K": (4.2, 1, 15),
    "Lactate": (1, 0.1, 40),
    "MAP": (77, 10, 250),
    "MechVent": (0, 0, 1),
    "Mg": (2, 0.2, 15),
    "Na": (140, 90, 200),
    "NIDiasABP": (59, 5, 250),
    "NIMAP": (77, 10, 250),
    "NISysABP": (118, 20, 300),
    "PaCO2": (40, 5, 200),
    "PaO2": (95, 10, 700),
    "pH": (7.4, 6.3, 8),
    "Platelets": (250, 1, 2500),
    "RespRate": (19, 1, 100),
    "SaO2": (98, 20, 100),
    "SysABP": (118, 20, 300),
    "Temp": (36.6, 25, 45),
    "TroponinI": (0.01, 0, 100),
    "TroponinT": (0.01, 0, 50),
    "Urine": (70, 0, 5000),
    "WBC": (8, 0, 600),
}
CHANNELS = tuple(Channel(name, normal) for name, (normal, _, _) in PARAMETERS.items())
_LEAST = pd.Series({name: least for name, (_, least, _) in PARAMETERS.items()})
_MOST = pd.Series({name: most for name, (_, _, most) in PARAMETERS.items()})


def load_physionet2012(sets: str = "abc", *, limit: int | None = None) -> Stays:
    """The challenge's stays, with `x` of shape `[stays, 48, 80]`, computed once.

    `kind` is the ICUType, which is not among the columns; cardiac surgery recovery is the target.
    `stay` and `groups` are the record number, and `part` is the set.

    Args:
        sets: Which of the challenge's three sets of 4,000 stays to load.
        limit: Take only the first so many stays of each.
    """
    if not sets or not set(sets) <= set("abc"):
        raise InputError(f"PhysioNet 2012 has the sets a, b and c, not {sets!r}.")
    if limit is not None and limit < 1:
        raise InputError(f"limit must be at least 1, not {limit}.")
    loaded = [_load_set(name, limit) for name in sorted(set(sets))]
    rows = {field: np.concatenate([arrays[field] for arrays in loaded]) for field in loaded[0]}
    columns, continuous = describe_columns(CHANNELS)
    return Stays(
        **rows,
        target=rows["kind"] == CARDIAC_SURGERY_RECOVERY,
        groups=rows["stay"],
        columns=columns,
        continuous=continuous,
    )


def _load_set(name: str, limit: int | None) -> dict[str, np.ndarray]:
    forms = (f"physionet2012/set-{name}{suffix}" for suffix in (".tar.gz", ".tar.xz", ""))
    source = find(*forms, url=f"{PHYSIONET_URL}/set-{name}.tar.gz")
    records = list(read_files(source, "[0-9]*.txt").values())[:limit]
    outcomes_name = f"Outcomes-{name}.txt"
    outcomes = find(f"physionet2012/{outcomes_name}", url=f"{PHYSIONET_URL}/{outcomes_name}")

    def compute() -> dict[str, np.ndarray]:
        x, stay, kind = map(np.array, zip(*map(_read_record, records), strict=True))
        died = pd.read_csv(outcomes, index_col="RecordID")["In-hospital_death"].reindex(stay)
        if died.isna().any():
            raise InputError(f"{outcomes} has no outcome for record {died.isna().idxmax()}.")
        y, part = died.to_numpy(np.int64), np.full(len(stay), name)
        return {"x": x, "y": y, "stay": stay, "kind": kind, "part": part}

    inputs = [repr(PARAMETERS).encode(), outcomes.read_bytes(), *records]
    return cached(f"physionet2012-{name}", inputs, compute)


def _read_record(content: bytes) -> tuple[np.ndarray, int, int]:
    """A stay's hourly array, record number and ICUType."""
    table = pd.read_csv(io.BytesIO(content), na_filter=False)
    names, values = table.Parameter.to_numpy(), table.Value.to_numpy(float)
    hours = np.array([int(time[:-3]) + int(time[-2:]) / 60 for time in table.Time.tolist()])
    # Other names have no range, and fail both comparisons.
    kept = (values >= _LEAST.reindex(names).to_numpy()) & (
        values <= _MOST.reindex(names).to_numpy()
    )
    x = discretise(hours[kept], names[kept], values[kept], CHANNELS)
    return x, int(values[names == "RecordID"][0]), int(values[names == "ICUType"][0])
