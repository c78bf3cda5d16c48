import numpy as np
import pytest

from experiments.datasets.stays import Channel, describe_columns, discretise
from kdjax.errors import InputError

CHANNELS = [Channel("pulse", 80), Channel("eyes", "open", ("None", "open"))]


def hourly(*readings):
    hours, names, values = np.array(readings, object).reshape(-1, 3).T
    return discretise(hours.astype(float), names, values, CHANNELS)


def test_last_reading_of_an_hour_wins_and_holds():
    x = hourly(
        (2.0, "pulse", 70),
        (1.5, "pulse", 60),
        (0.0, "eyes", "None"),
        (2.01, "eyes", "open"),
        (48.0, "pulse", 90),
        (48.5, "pulse", 1),
        (-0.5, "pulse", 2),
        (3.0, "other", 3),
    )
    expected = [[80, 1, 0, 0, 1], [70, 1, 0, 1, 0], [70, 0, 1, 0, 1]]
    assert x.tolist() == [*expected, *[[70, 0, 1, 0, 0]] * 44, [90, 0, 1, 1, 0]]


def test_stay_without_readings_is_normal():
    assert hourly().tolist() == [[80, 0, 1, 0, 0]] * 48


def test_unknown_category_is_refused():
    with pytest.raises(InputError, match="'shut' is not a value of eyes"):
        hourly((1, "eyes", "shut"))


def test_column_names():
    names, continuous = describe_columns(CHANNELS)
    assert names.tolist() == ["pulse", "eyes=None", "eyes=open", "pulse measured", "eyes measured"]
    assert continuous.tolist() == [True, False, False, False, False]
