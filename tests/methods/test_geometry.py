"""What spares a first fit from importing scikit-learn gives what scikit-learn would."""

import subprocess
import sys

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import kmeans_plusplus
from sklearn.utils.extmath import randomized_svd

from kdjax.geometry import distances, embedding

POINTS = np.random.default_rng(0).normal(size=(300, 40)).astype("f4")


@pytest.mark.parametrize("worth_importing", [0, 10**8])
def test_the_nearest_points(monkeypatch, worth_importing):
    monkeypatch.setattr(distances, "_WORTH_IMPORTING", worth_importing)
    monkeypatch.setattr(distances, "_VALUES_A_BLOCK", 7000)
    found, places = distances.nearest(POINTS, POINTS[:100], 5)
    every = cdist(POINTS, POINTS[:100])
    np.testing.assert_array_equal(places, every.argsort(1)[:, :5])
    np.testing.assert_allclose(found, np.sort(every)[:, :5], atol=1e-5)


def test_of_equally_near_points_the_first_are_taken():
    points = np.arange(200)[:, None] % 2
    assert distances.nearest(points[:2], points, 3)[1].tolist() == [[0, 2, 4], [1, 3, 5]]


def test_points_far_apart():
    expected, _ = kmeans_plusplus(POINTS, 20, random_state=0)
    np.testing.assert_array_equal(distances.far_apart(POINTS, 20), expected)


@pytest.mark.parametrize("rows", [POINTS, POINTS.T], ids=["tall", "wide"])
def test_the_main_axes(rows):
    sizes, axes = embedding._main_axes(rows, 10)
    _, expected_sizes, expected_axes = randomized_svd(rows, 10, n_iter=2, random_state=0)
    np.testing.assert_allclose(sizes, expected_sizes, 1e-4)
    np.testing.assert_allclose(abs((axes * expected_axes).sum(1)), 1, 1e-3)


@pytest.mark.slow
def test_a_default_fit_imports_neither_scikit_learn_nor_the_report():
    code = """
import sys, kdjax.api, kdjax.methods.auto.targets
assert not {"sklearn", "scipy.stats", "kdjax.report"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
