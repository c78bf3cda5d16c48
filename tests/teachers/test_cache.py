import contextlib
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from kdjax import InputError, Teacher
from kdjax.teachers.cache import Cache

X = np.arange(40.0).reshape(20, 2) ** 0.5


class Service:
    def __init__(self, fails_after=np.inf):
        self.asked, self.fails_after = 0, fails_after

    def __call__(self, x):
        if self.asked >= self.fails_after:
            raise ConnectionError
        self.asked += len(x)
        rows = x.to_numpy(float) if isinstance(x, pd.DataFrame) else x
        return softmax(np.array([row[:2] for row in rows]), axis=1)


@pytest.fixture
def cost(ask, tmp_path):
    """How many rows it takes to answer `x`, with the right answers."""

    def cost(x, **options):
        service = Service()
        options = {"name": "paid", "cache": tmp_path, "check_repeatable": False} | options
        np.testing.assert_allclose(ask(Teacher(service, **options), x), Service()(x), atol=1e-6)
        return service.asked

    return cost


def test_after_a_failure_only_the_rest_is_asked(ask, cost, tmp_path):
    options = {"name": "paid", "cache": tmp_path, "batch_size": 5, "check_repeatable": False}
    with pytest.raises(ConnectionError):
        ask(Teacher(Service(fails_after=15), **options), X)
    assert cost(X[::-1]) == 5
    assert cost(X, check_repeatable=True) == 0


@pytest.mark.parametrize(
    "container",
    [
        np.array,
        pd.DataFrame,
        lambda x: pd.DataFrame(x).astype("Float64"),
        lambda x: [np.tile(row, 1 + i % 2) for i, row in enumerate(x)],
    ],
)
def test_changed_rows_are_asked_again(cost, container):
    changed = X.copy()
    changed[[3, 11], 1] += 1e-12
    assert [cost(container(x)) for x in (X, changed, X)] == [20, 2, 0]


def test_another_name_class_list_or_column_name_is_another_question(cost):
    assert [cost(X), cost(X, name="other"), cost(X, classes=["a", "b"])] == [20] * 3
    assert [cost(pd.DataFrame(X, columns=list(names))) for names in ("ab", "ba")] == [20] * 2


def test_an_unanswered_row_is_asked_again(ask, cost, tmp_path):
    def patchy(x):
        return np.where(x[:, :1] == 0, np.nan, Service()(x))

    ask(Teacher(patchy, name="paid", cache=tmp_path, missing="skip"), X)
    assert cost(X) == 1


def test_a_cache_of_version_1_still_answers(ask, cost, tmp_path):
    shutil.copy(Path(__file__).parent / "cache-v1/answers.sqlite", tmp_path)
    x = np.array([[0.0, 1.0], [2.0, 0.5]])
    assert cost(x, classes=["a", "b"]) == cost(pd.DataFrame(x), classes=["a", "b"]) == 0


def test_a_newer_or_damaged_cache_is_refused(cost, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "answers.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match="version 2"):
        cost(X)
    (tmp_path / "answers.sqlite").write_text("not a database" * 20)
    with pytest.raises(InputError, match="Cannot use the cache"):
        cost(X)


@pytest.mark.parametrize("version", [0, 1])
def test_the_users_own_database_is_left_alone(tmp_path, version):
    with contextlib.closing(sqlite3.connect(path := tmp_path / "answers.sqlite")) as database:
        database.executescript(f"CREATE TABLE answers (key, probs); PRAGMA user_version={version}")
    before = path.read_bytes()
    with pytest.raises(InputError, match="not a cache of kdjax"):
        Cache(tmp_path, "teacher")
    assert path.read_bytes() == before
