"""Picks the rows that are most worth a question: typical ones first, and then doubtful ones."""

import math

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances

_ROUNDS = 8  # after the first
_FIRST_SHARE = 0.2
_SHORTLIST = 2  # doubtful rows for each one that is picked
_MOST_CLUSTERS = 256
_ROWS_A_CLUSTER = 50


def round_sizes(count: int) -> list[int]:
    """
    >>> round_sizes(500), round_sizes(3)
    ([100, 50, 50, 50, 50, 50, 50, 50, 50], [1, 1, 1])
    """
    ends = np.linspace(math.ceil(_FIRST_SHARE * count), count, _ROUNDS + 1).round().astype(int)
    return [size for size in np.diff(ends, prepend=0).tolist() if size]


def typical(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` of the `points`, each the nearest to the centre of a cluster.

    Many are taken from random parts of the points in turn, which keeps the cost linear.
    """
    order, parts = rng.permutation(len(points))[: _ROWS_A_CLUSTER * count], []
    for start in range(step := math.ceil(count / _MOST_CLUSTERS)):
        rows, clusters = order[start::step], len(range(start, count, step))
        # Equal rows share a cluster, so there may be too few, and random rows make up the rest.
        distinct = len(np.unique(points[rows], axis=0))
        means = KMeans(min(clusters, distinct), max_iter=10, random_state=0).fit(points[rows])
        nearest = np.unique(pairwise_distances(means.cluster_centers_, points[rows]).argmin(1))
        parts.append(np.r_[rows[nearest], np.delete(rows, nearest)][:clusters])
    return np.concatenate(parts)


def doubtful(
    probs: np.ndarray, points: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """`count` rows, unlike one another, of those whose two likeliest classes are closest."""
    second, first = np.sort(probs, axis=1)[:, -2:].T
    shortlist = np.argsort(first - second, kind="stable")[: _SHORTLIST * count]
    return shortlist[typical(points[shortlist], count, rng)]
