"""Targets for rows that no teacher was asked about, from those of the other rows."""

import numpy as np

from kdjax.geometry.simplex import normalised
from kdjax.geometry.structure import Structure

_LANDMARKS, _FITTED_ROWS, _BLOCK = 1500, 10_000, 2**13
_NARROWNESS, _RIDGE = 0.7, 0.01
_LEAST_LEAD = 0.7  # of the way from an even guess to certainty
_UNRELATED = 0.1


def spread(structure: Structure, probs: np.ndarray) -> np.ndarray:
    """Fills the rows of zeros by kernel ridge regression, smoothed along the graph.

    It works on square roots, in which a teacher's second and third choices count too.
    """
    from sklearn.kernel_approximation import Nystroem  # slow to import
    from sklearn.linear_model import Ridge

    points, known, roots = structure.points, probs.sum(1) > 0, np.sqrt(probs)
    fitted = np.random.default_rng(0).permutation(np.flatnonzero(known))[:_FITTED_ROWS]
    kernel = Nystroem(
        gamma=_NARROWNESS / (points.var(0).sum() + 1e-9),
        n_components=min(_LANDMARKS, len(fitted)),
        random_state=0,
    )
    ridge = Ridge(_RIDGE).fit(kernel.fit_transform(np.float64(points[fitted])), roots[fitted])
    rows = np.flatnonzero(~known)
    for block in np.split(rows, range(_BLOCK, len(rows), _BLOCK)) if len(rows) else ():
        roots[block] = ridge.predict(kernel.transform(points[block])).reshape(len(block), -1)
    return normalised(np.maximum(structure.relaxed(roots, known), 0) ** 2)


def is_clear(probs: np.ndarray) -> np.ndarray:
    """The rows worth training on. The student is left to settle the others."""
    even = 1 / probs.shape[1]
    return probs.max(1) >= even + _LEAST_LEAD * (1 - even)


def is_at_random(structure: Structure, answered: np.ndarray) -> bool:
    """Whether the rows without an answer lie anywhere, unlike those on which a rule is silent."""
    own = answered - answered.mean()
    around = structure.around(own[:, None])[:, 0]
    return bool(own @ around < _UNRELATED * np.linalg.norm(own) * np.linalg.norm(around))
