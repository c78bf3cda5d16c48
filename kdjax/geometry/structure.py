"""Three learners that infer a row's class from other rows: near, far and linear."""

import weakref

import numpy as np
from scipy import linalg, sparse
from scipy.special import softmax

from kdjax.geometry.distances import nearest
from kdjax.geometry.embedding import digest, embed, shuffled
from kdjax.geometry.simplex import normalised
from kdjax.training.stage import Problem

_CORE_ROWS = 8000
_NEIGHBOURS = 10
_HOPS = 20
_KEPT_A_HOP = 0.99
_KEPT_IN_RELAXING = 0.8
_LEAST_LIFT = 0.01
_SHARED_BYTES = 2**28


class Structure:
    """The rows' points, and a graph of their nearest neighbours.

    The graph links a core of the rows, those of `preferred` first. Every other row speaks and
    listens through its neighbours there, which keeps the cost linear in the number of rows.
    """

    def __init__(self, points: np.ndarray, preferred: np.ndarray, sequential: bool):
        order = shuffled(len(points))
        first = np.cumsum(preferred[order]) <= _CORE_ROWS // 2
        order = order[np.argsort(~(preferred[order] & first), kind="stable")]
        self.points, self.sequential = points, sequential
        self._core, self._rest = np.split(order, [_CORE_ROWS])

        links = self._links(points)
        inner, outer = links[self._core], links[self._rest]
        inner = inner - sparse.diags(inner.diagonal())
        inner = inner + inner.T
        scale = sparse.diags((np.asarray(inner.sum(1)).ravel() + 1e-9) ** -0.5)
        self._hop = (_KEPT_A_HOP * scale @ inner @ scale).astype(np.float32).tocsr()
        self._outer = outer.multiply(1 / outer.sum(1)).tocsr()

    def _links(self, points: np.ndarray) -> sparse.csr_matrix:
        count = min(_NEIGHBOURS + 1, len(self._core))
        distances, places = nearest(points, self.points[self._core], count)
        reach = distances.max(1, keepdims=True) + 1e-9
        weights = np.exp(-2 * (distances / reach) ** 2, dtype=np.float32)
        parts = weights.ravel(), places.ravel(), count * np.arange(len(points) + 1)
        return sparse.csr_matrix(parts, shape=(len(points), len(self._core)))

    def opinions(self, examples: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """`[rows, C, 3]`: the log of how far each learner raises each class over an even guess.

        Args:
            examples: `[rows, C]`, the weight of each row as an example of each class. A class
                with no example is neither raised nor lowered.
            folds: No row's opinion draws on its own fold. Fold -1 is never held out.
        """
        taught = examples.sum(0) > 0
        examples = examples[:, taught].astype(np.float32)
        opinions = np.zeros((len(folds), len(taught), 3), np.float32)
        linear = _Discriminant(self.points, examples)
        for fold in np.unique(folds) if taught.sum() > 1 else ():
            rows = np.flatnonzero(folds == fold)
            held = rows if fold >= 0 else rows[:0]
            others = examples.copy()
            others[held] = 0
            votes = [*self._spread(others, rows), linear.predict(self.points[rows], without=held)]
            opinions[np.ix_(rows, taught)] = _log_lifts(votes)
        return opinions

    def opinions_about(self, points: np.ndarray, examples: np.ndarray) -> np.ndarray:
        """As `opinions`, for other `points`, which have no say themselves."""
        taught, links = examples.sum(0) > 0, self._links(points)
        opinions = np.zeros((len(points), len(taught), 3), np.float32)
        if taught.sum() > 1:
            examples = examples[:, taught].astype(np.float32)
            near, far = (links @ at_core for at_core in self._at_core(examples))
            linear = _Discriminant(self.points, examples).predict(points, without=self._core[:0])
            opinions[:, taught] = _log_lifts([near, far, linear])
        return opinions

    def around(self, values: np.ndarray) -> np.ndarray:
        """For each row, the mean of its neighbours' `values`, which are `[rows, C]`."""
        means, at_core = np.empty_like(values), values[self._core]
        means[self._core] = self._hop @ at_core / (np.asarray(self._hop.sum(1)) + 1e-9)
        means[self._rest] = self._outer @ at_core
        return means

    def relaxed(self, values: np.ndarray, fixed: np.ndarray) -> np.ndarray:
        """`values`, each drawn towards those around it, but for the `fixed` rows."""
        pull, relaxed = np.float32(_KEPT_IN_RELAXING) * ~fixed[:, None], values
        for _ in range(_HOPS):
            relaxed = values + pull * (self.around(relaxed) - values)
        return relaxed

    def _at_core(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What reaches the core in one hop, and in many: label spreading (Zhou et al., 2004)."""
        sources = examples[self._core] + self._outer.T @ examples[self._rest]
        near = far = self._hop @ sources + sources
        for _ in range(_HOPS - 1):
            far = self._hop @ far + sources
        return near, far

    def _spread(self, examples: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
        everywhere, reached = np.empty_like(examples), []
        for at_core in self._at_core(examples):
            everywhere[self._core], everywhere[self._rest] = at_core, self._outer @ at_core
            reached.append(everywhere[rows])
        return reached


def _log_lifts(votes: list[np.ndarray]) -> np.ndarray:
    lifts = np.dstack([normalised(vote + 1e-20) for vote in votes]) * votes[0].shape[1]
    return np.log(lifts + _LEAST_LIFT)


class _Discriminant:
    """Linear discriminant analysis, shrunk towards the nearest centroid where examples are few."""

    def __init__(self, points: np.ndarray, examples: np.ndarray):
        self._points, self._examples = points, examples
        self._all = self._moments(np.flatnonzero(examples.any(1)))
        # One round example for each dimension.
        self._prior = (np.square(points).sum(1).mean() + 1e-6) * np.eye(points.shape[1])

    def _moments(self, rows: np.ndarray) -> list[np.ndarray]:
        points, examples = self._points[rows], self._examples[rows]
        moments = examples.sum(0), examples.T @ points, points.T * examples.sum(1) @ points
        return [moment.astype(np.float64) for moment in moments]

    def predict(self, points: np.ndarray, without: np.ndarray) -> np.ndarray:
        counts, sums, squares = map(np.subtract, self._all, self._moments(without))
        counts = np.maximum(counts, 0) + 1e-3
        means = sums / counts[:, None]
        covariance = (squares - sums.T @ means + self._prior) / (counts.sum() + len(squares))
        weights = linalg.solve(covariance, means.T, assume_a="sym")
        bias = np.log(counts) - (means.T * weights).sum(0) / 2
        return softmax(points @ weights.astype(np.float32) + bias, axis=1)


_shared: dict[bytes, Structure] = {}


def structure_of(problem: Problem, answered: np.ndarray) -> Structure:
    """It does not depend on the labels, so splits that have the same rows share it."""
    key = digest(problem) + answered.tobytes()
    if (structure := _shared.get(key)) is None:
        while sum(kept.points.nbytes for kept in list(_shared.values())) > _SHARED_BYTES:
            _shared.pop(next(iter(_shared)), None)
        structure = _shared[key] = Structure(embed(problem), answered, problem.sequential)
        weakref.finalize(problem, _shared.pop, key, None)
    return structure
