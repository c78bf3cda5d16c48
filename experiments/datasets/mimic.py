"""In-hospital mortality, from the files of the MIMIC-III benchmark (Harutyunyan et al., 2019)."""

import io
import os
from pathlib import Path

import numpy as np
import pandas as pd

from experiments.datasets.archives import read_files
from experiments.datasets.lookup import find
from experiments.datasets.stays import Channel, Stays, describe_columns, discretise
from kdjax.errors import InputError

_TASK = "in-hospital-mortality"
_ORIGIN = "the benchmark's scripts, run on MIMIC-III (which needs PhysioNet credentials),"

_Files = dict[str, bytes]

# The benchmark's channels and categories, in its order and with its spelling.
# fmt: off
CHANNELS = (
    Channel("Capillary refill rate", "0.0", ("0.0", "1.0")),
    Channel("Diastolic blood pressure", 59.0),
    Channel("Fraction inspired oxygen", 0.21),
    Channel("Glascow coma scale eye opening", "4 Spontaneously", (
        "To Pain", "3 To speech", "1 No Response", "4 Spontaneously", "None", "To Speech",
        "Spontaneously", "2 To pain",
    )),
    Channel("Glascow coma scale motor response", "6 Obeys Commands", (
        "1 No Response", "3 Abnorm flexion", "Abnormal extension", "No response",
        "4 Flex-withdraws", "Localizes Pain", "Flex-withdraws", "Obeys Commands",
        "Abnormal Flexion", "6 Obeys Commands", "5 Localizes Pain", "2 Abnorm extensn",
    )),
    Channel("Glascow coma scale total", "15", (
        "11", "10", "13", "12", "15", "14", "3", "5", "4", "7", "6", "9", "8",
    )),
    Channel("Glascow coma scale verbal response", "5 Oriented", (
        "1 No Response", "No Response", "Confused", "Inappropriate Words", "Oriented",
        "No Response-ETT", "5 Oriented", "Incomprehensible sounds", "1.0 ET/Trach", "4 Confused",
        "2 Incomp sounds", "3 Inapprop words",
    )),
    Channel("Glucose", 128.0),
    Channel("Heart Rate", 86.0),
    Channel("Height", 170.0),
    Channel("Mean blood pressure", 77.0),
    Channel("Oxygen saturation", 98.0),
    Channel("Respiratory rate", 19.0),
    Channel("Systolic blood pressure", 118.0),
    Channel("Temperature", 36.6),
    Channel("Weight", 81.0),
    Channel("pH", 7.4),
)
# fmt: on


def load_mimic(source: str | os.PathLike[str] | None = None, *, demo: bool = False) -> Stays:
    """The benchmark's stays, with `x` of shape `[stays, 48, 76]`. Elective ones are the target.

    `kind` is the admission type and `groups` the subject. `part` is "train", "val" or "test";
    without `val_listfile.csv`, no stay is "val". Nothing is cached: the data is restricted.

    Args:
        source: A folder or archive with `in-hospital-mortality/`, `all_stays.csv` and
            `ADMISSIONS.csv`. By default, `mimic3` under `KDJAX_DATA`.
        demo: Look up the open demo, `mimic3-demo`, in place of the full database.
    """
    if source is None:
        name = "mimic3-demo" if demo else "mimic3"
        source = find(f"{name}/benchmark.tar.gz", name, origin=_ORIGIN)
    source = Path(source)
    if not source.exists():
        raise InputError(f"{source} does not exist.")

    files = _read_benchmark(source)
    stays = _list_stays(files).join(_episodes(files), on="stay")
    unknown = stays.stay[stays.ADMISSION_TYPE.isna()]
    if len(unknown):
        raise InputError(
            f"all_stays.csv and ADMISSIONS.csv give no admission for {unknown.iloc[0]}."
        )
    columns, continuous = describe_columns(CHANNELS)
    return Stays(
        x=np.stack([_read_stay(files, name) for name in stays.folder + "/" + stays.stay]),
        y=np.array(stays.y_true, np.int64),
        stay=np.array(stays.stay.tolist()),
        kind=np.array(stays.ADMISSION_TYPE.tolist()),
        target=np.array(stays.ADMISSION_TYPE == "ELECTIVE"),
        groups=np.array(stays.SUBJECT_ID, np.int64),
        part=np.array(stays.part.tolist()),
        columns=columns,
        continuous=continuous,
    )


def _read_benchmark(source: Path) -> _Files:
    """The task's files by their paths within it, and the two tables of admissions."""
    patterns = "all_stays.csv", "ADMISSIONS.csv", f"{_TASK}/*.csv", f"{_TASK}/*/*.csv"
    return {
        str(path).rpartition(f"{_TASK}/")[2] if _TASK in path.parts else path.name: content
        for path, content in read_files(source, *patterns).items()
    }


def _list_stays(files: _Files) -> pd.DataFrame:
    lists = [
        _table(files, f"{part}/listfile.csv", ["stay", "y_true"]).assign(folder=part, part=part)
        for part in ("train", "test")
    ]
    stays = pd.concat(lists, ignore_index=True)
    if "val_listfile.csv" in files:
        validation = _table(files, "val_listfile.csv", ["stay"])
        stays.loc[stays.stay.isin(validation.stay), "part"] = "val"
    return stays


def _episodes(files: _Files) -> pd.DataFrame:
    """The subject and admission type of every stay, by the name that the benchmark gives it."""
    stays = _table(files, "all_stays.csv", ["SUBJECT_ID", "HADM_ID", "INTIME"])
    admissions = _table(files, "ADMISSIONS.csv", ["HADM_ID", "ADMISSION_TYPE"])
    stays = stays.merge(admissions, on="HADM_ID", how="left").sort_values("INTIME", kind="stable")
    episode = stays.groupby("SUBJECT_ID").cumcount() + 1
    return stays.set_index(stays.SUBJECT_ID + "_episode" + episode.astype(str) + "_timeseries.csv")


def _read_stay(files: _Files, name: str) -> np.ndarray:
    table = _table(files, name, ["Hours", *(channel.name for channel in CHANNELS)])
    cells, names = table.to_numpy()[:, 1:], table.columns.to_numpy()[1:]
    row, column = np.nonzero(cells != "")
    try:
        return discretise(
            table.Hours.to_numpy(float)[row], names[column], cells[row, column], CHANNELS
        )
    except ValueError as error:
        raise InputError(f"{name}: {error}") from error


def _table(files: _Files, name: str, columns: list[str]) -> pd.DataFrame:
    """The `columns` of a file, in whichever case it spells them."""
    if name not in files:
        raise InputError(f"The MIMIC-III benchmark lacks {name}.")
    # Read as text: "None" and "1.0" are categories, not a gap and a number.
    table = pd.read_csv(io.BytesIO(files[name]), dtype=object, na_filter=False)
    spelling = {column.lower(): column for column in columns}
    table = table.rename(columns=lambda column: spelling.get(column.lower(), column))
    if missing := [column for column in columns if column not in table]:
        raise InputError(f"{name} has no column {missing[0]}.")
    return table[columns]
