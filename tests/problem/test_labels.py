"""Labels that are not one class for each row."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from kdjax import InputError
from kdjax.problem.dataset import read_dataset


@pytest.mark.parametrize(
    "y",
    [
        [[0, 0], [0, 0, 0]],
        [[0, 1], [1, 1]],
        [{"a"}, {"a", "b"}],
        pd.Series([("a",), ("a", "b")]),
        [np.zeros((2, 2)), np.zeros((2, 3))],
        pd.DataFrame({"cat": [0, 1], "dog": [1, 1]}),
    ],
)
def test_several_labels_a_row_are_beyond_a_stated_limit(y):
    with pytest.raises(InputError, match="one class for each row"):
        read_dataset(np.eye(2), y)


def test_numbers_that_seldom_repeat_look_like_regression():
    x, y = np.ones((120, 1)), np.arange(120) % 111
    with pytest.warns(UserWarning, match="120 labels are 111 different numbers.*regression"):
        read_dataset(x, y)
    with warnings.catch_warnings(action="error"):
        read_dataset(x, y % 40)
        read_dataset(x[:20], y[:20])
        read_dataset(x, y, classes=range(111))
        read_dataset(x, y, taught={"teacher": range(111)})


@pytest.mark.parametrize("names", [["b", None, "a"], [2, None, 1]])
@pytest.mark.parametrize(
    "container",
    [pl.Series, pa.array, lambda names: pa.chunked_array([names]).dictionary_encode()],
)
def test_labels_of_other_libraries(container, names):
    assert read_dataset(np.eye(3), container(names)).labels.tolist() == [1, -1, 0]
