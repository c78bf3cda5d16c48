"""Label spreading (Zhou et al., 2004) over a graph of nearest neighbours."""

import numpy as np
from scipy import sparse
from sklearn.neighbors import NearestNeighbors

_NEIGHBOURS = 10
_HOPS = 25
_KEPT_A_HOP = 0.99


class Graph:
    """Links the rows `core` to one another. Every other row only listens to its neighbours there,
    which keeps the cost linear in the number of rows.
    """

    def __init__(self, points: np.ndarray, core: np.ndarray):
        count = min(_NEIGHBOURS + 1, len(core))
        search = NearestNeighbors(n_neighbors=count, algorithm="brute").fit(points[core])
        self._links = search.kneighbors_graph(points, mode="distance").astype(np.float32)
        distances = self._links.data.reshape(-1, count)
        self._links.data = np.exp(-2 * (distances / (distances[:, -1:] + 1e-9)) ** 2).ravel()

        inner = self._links[core]
        inner = inner - sparse.diags(inner.diagonal())
        inner = inner + inner.T
        scale = sparse.diags((np.asarray(inner.sum(1)).ravel() + 1e-9) ** -0.5)
        self._hop, self._core = (_KEPT_A_HOP * scale @ inner @ scale).astype(np.float32), core

    def spread(self, sources: np.ndarray) -> np.ndarray:
        """How much of each column of `sources`, `[rows, columns]`, reaches each row."""
        reached = sources = sources[self._core].astype(np.float32)
        for _ in range(_HOPS):
            reached = self._hop @ reached + sources
        everywhere = self._links @ reached / np.asarray(self._links.sum(1))
        everywhere[self._core] = reached
        return everywhere
