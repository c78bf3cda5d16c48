import numpy as np
import pytest

from experiments.datasets.cache import cached
from experiments.datasets.lookup import cache_dir


def test_same_inputs_are_computed_once():
    assert cached("a", [b"1", b"23"], lambda: {"x": np.array(1)})["x"] == 1
    assert cached("a", [b"1", b"23"], lambda: {"x": np.array(2)})["x"] == 1
    assert cached("a", [b"12", b"3"], lambda: {"x": np.array(3)})["x"] == 3


def test_failed_write_leaves_nothing():
    with pytest.raises(ValueError, match="pickle"):
        cached("a", [], lambda: {"x": np.arange(3), "y": np.array([None])})
    assert not [path for path in cache_dir().rglob("*") if path.is_file()]
