"""Distances between points. scikit-learn has all this, but a first fit would wait to import it."""

from collections.abc import Iterator

import numpy as np

_VALUES_A_BLOCK = 2**19
_WORTH_IMPORTING = 10**8  # pairs of points


def squared_distances(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`[points, others]`, in float64."""
    points, others = np.asarray(points, np.float64), np.asarray(others, np.float64)
    squares = -2 * points @ others.T
    squares += np.einsum("ij,ij->i", points, points)[:, None]
    squares += np.einsum("ij,ij->i", others, others)
    return np.maximum(squares, 0, out=squares)


def nearest(points: np.ndarray, others: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each point, the distances and places of the `count` nearest `others`, nearest first."""
    if len(points) * len(others) > _WORTH_IMPORTING:
        from sklearn.neighbors import NearestNeighbors

        return NearestNeighbors(n_neighbors=count, algorithm="brute").fit(others).kneighbors(points)
    blocks = _nearest_by_block(points, others.astype(np.float64), count)
    distances, places = zip(*blocks, strict=True)
    return np.concatenate(distances), np.concatenate(places)


def _nearest_by_block(
    points: np.ndarray, others: np.ndarray, count: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    size = max(1, _VALUES_A_BLOCK // len(others))
    for start in range(0, len(points), size):
        squares = squared_distances(points[start : start + size], others)
        # `argpartition` would break ties differently on each kind of processor.
        edge = np.partition(squares, count - 1, axis=1)[:, [count - 1]]
        rows, places = np.divmod(np.flatnonzero(squares <= edge), len(others))
        near = squares[rows, places]
        firsts = np.searchsorted(rows, np.arange(len(squares)))
        picks = np.lexsort((near, rows))[firsts[:, None] + np.arange(count)]
        yield np.sqrt(near[picks]), places[picks]


def far_apart(points: np.ndarray, count: int) -> np.ndarray:
    """`count` of the points, by greedy k-means++ (Arthur and Vassilvitskii, 2007)."""
    rng, tries = np.random.RandomState(0), 2 + int(np.log(count))
    chosen = [int(rng.uniform() * len(points))]
    gaps = squared_distances(points[chosen], points)[0]
    for _ in range(count - 1):
        reach = np.cumsum(gaps)
        candidates = np.searchsorted(reach, rng.uniform(size=tries) * reach[-1])
        left = np.minimum(gaps, squared_distances(points[candidates], points))
        best = left.sum(1).argmin()
        chosen.append(candidates[best])
        gaps = left[best]
    return points[chosen]
