"""Windows of the raw recordings behind UCI HAR, which stand in for its 561 features."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.datasets.archives import read_file, read_files
from experiments.datasets.lookup import find
from kdjax.errors import InputError

HAPT_URL = (
    "https://archive.ics.uci.edu/static/public/341/"
    "smartphone+based+recognition+of+human+activities+and+postural+transitions.zip"
)
# These are as in UCI HAR.
_TEST_PEOPLE = (2, 4, 9, 10, 12, 13, 18, 20, 24)
_WINDOW = 128
_ACTIVITIES = 6  # Higher numbers are the transitions between them.


class Windows(NamedTuple):
    """Rows that overlap their neighbours, so a split must keep each person on one side."""

    x: np.ndarray
    y: np.ndarray
    people: np.ndarray


class _Bout(NamedTuple):
    signals: np.ndarray
    activity: int
    person: int


def load_hapt() -> tuple[Windows, Windows]:
    """The windows of UCI HAR's 21 training people, and of its 9 test people.

    `x` is float32 `[rows, 128, 6]`: the accelerometer's three axes, then the gyroscope's. Windows
    overlap by half, and each lies within one bout of one activity.
    """
    source = find("hapt/hapt.zip", "hapt/RawData", "hapt/recordings.npz", url=HAPT_URL)
    bouts = _read_packed(source) if source.suffix == ".npz" else _read_raw(source)
    windows = [
        (signals[start : start + _WINDOW], activity, person)
        for signals, activity, person in bouts
        if activity <= _ACTIVITIES
        for start in range(0, len(signals) - _WINDOW + 1, _WINDOW // 2)
    ]
    x, y, people = map(np.array, zip(*windows, strict=True), (np.float32, np.int64, np.int64))
    in_test = np.isin(people, _TEST_PEOPLE)
    train, test = (Windows(x[rows], y[rows], people[rows]) for rows in (~in_test, in_test))
    return train, test


def _read_packed(path: Path) -> Iterator[_Bout]:
    with np.load(path, allow_pickle=False) as arrays:
        signals = np.split(arrays["signals"], np.cumsum(arrays["length"])[:-1])
        return map(_Bout, signals, arrays["activity"], arrays["person"])


def _read_raw(source: Path) -> Iterator[_Bout]:
    recordings = {
        path.name: np.loadtxt(io.BytesIO(content), ndmin=2)
        for path, content in read_files(source, "acc_*.txt", "gyro_*.txt").items()
    }

    def samples(name: str, first: int, last: int) -> np.ndarray:
        if name not in recordings:
            raise InputError(f"{source} lacks {name}, which labels.txt refers to.")
        if len(recordings[name]) < last:
            raise InputError(f"{name} in {source} ends before sample {last}, which has a label.")
        return recordings[name][first - 1 : last]  # Samples count from 1.

    labels = np.loadtxt(io.BytesIO(read_file(source, "labels.txt")), np.int64, ndmin=2)
    for experiment, person, activity, first, last in labels:
        names = (f"{sensor}_exp{experiment:02}_user{person:02}.txt" for sensor in ("acc", "gyro"))
        yield _Bout(np.hstack([samples(name, first, last) for name in names]), activity, person)
