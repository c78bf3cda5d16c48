"""Three experts' opinions of each row's class, multiplied, with weights that the labels choose."""

import warnings

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from kdjax.methods.auto.neighbours import Graph

_CORE_ROWS = 8000
_FOLDS = 4
_STAND_INS = 30
_STAND_INS_WORTH = 0.3  # in labels, for each class
_LABEL_WEIGHT = 10  # against the linear model's penalty
_LEAST_VOTE = 1e-3
#: Of the teachers, the neighbours and the linear model, until labels say otherwise.
_WEIGHTS = np.array([1.0, 1.5, 0.3], np.float32)
_WEIGHT_SPREAD = 0.5


def infer(points: np.ndarray, evidence: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each row's class probabilities. A labelled row is judged without its own label.

    Args:
        points: The rows' coordinates.
        evidence: The teachers' log odds, `[rows, C]`.
        labels: -1 for an unlabelled row. At least one is not.
    """
    rng = np.random.default_rng(0)
    labelled, core = _sample(labels, rng)
    graph = Graph(points, core)
    known = np.zeros_like(evidence)
    known[labelled, labels[labelled]] = 1
    stand_ins = _stand_ins(known, evidence, graph, core, rng)
    opinions = np.dstack([evidence, *_learners(points, graph, known + stand_ins)])

    held = labelled[known.sum(0)[labels[labelled]] > 1]  # a class's only label is never held out
    held = held[np.argsort(labels[held], kind="stable")]
    for fold in (held[start::_FOLDS] for start in range(min(_FOLDS, len(held)))):
        sources = known + stand_ins
        sources[fold] = 0
        opinions[fold, :, 1:] = np.dstack(_learners(points, graph, sources))[fold]
    weights, bias = _weigh(opinions[held], labels[held])
    return softmax(opinions @ weights + bias, axis=1)


def _sample(labels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The labelled rows to learn from, two of each class among them, and the graph's core."""
    order = rng.permutation(len(labels))
    firsts = [order[labels[order] == label][:2] for label in np.unique(labels[labels >= 0])]
    labelled = np.union1d(np.concatenate(firsts), order[labels[order] >= 0][: _CORE_ROWS // 2])
    others = order[~np.isin(order, labelled)][: max(_CORE_ROWS - len(labelled), _CORE_ROWS // 2)]
    return labelled, np.concatenate([labelled, others])


def _stand_ins(
    known: np.ndarray,
    evidence: np.ndarray,
    graph: Graph,
    core: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Fractions of a label, on rows that the teachers give a class and few real labels reach.

    Those of a class with no label weigh as much as an average class's labels.
    """
    reach = graph.spread(known.sum(1, keepdims=True))[core].astype(np.float64)
    claims = softmax(evidence[core], axis=1) ** 2 * np.exp(-reach / reach.mean()) + 1e-300
    counts, stand_ins = known.sum(0), np.zeros_like(known)
    worth = np.where(counts > 0, _STAND_INS_WORTH, counts[counts > 0].mean())
    for label in np.flatnonzero(evidence.any(0)):
        rows = rng.choice(core, _STAND_INS, p=claims[:, label] / claims[:, label].sum())
        np.add.at(stand_ins[:, label], rows, worth[label] / _STAND_INS)
    return stand_ins


def _learners(points: np.ndarray, graph: Graph, sources: np.ndarray) -> list[np.ndarray]:
    """The log-probabilities of the neighbours and of a linear model, from weighted labels."""
    votes = graph.spread(sources / (sources.sum(0) + 1e-9)) + 1e-20
    rows, labels = np.nonzero(sources)
    linear, present = np.zeros_like(votes), np.unique(labels)
    if len(present) > 1:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.filterwarnings("ignore", "The number of unique classes")
            model = LogisticRegression().fit(
                points[rows], labels, _LABEL_WEIGHT * sources[rows, labels]
            )
        linear[:, present] = model.predict_proba(points)
    return [np.log(p + _LEAST_VOTE) for p in (votes / votes.sum(1, keepdims=True), linear)]


def _weigh(opinions: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The experts' likeliest weights and each class's bias, given held-out labels and a prior."""
    bias = np.zeros(opinions.shape[1], np.float32)
    present, labels = np.unique(labels, return_inverse=True)
    if len(present) < 2:
        return _WEIGHTS, bias
    # Held-out labels say nothing against a class that has none.
    opinions, truth = opinions[:, present].astype(np.float64), np.eye(len(present))[labels]
    start, experts = np.r_[_WEIGHTS, np.zeros(len(present))], len(_WEIGHTS)

    def objective(theta: np.ndarray) -> tuple[float, np.ndarray]:
        log_probs = log_softmax(opinions @ theta[:experts] + theta[experts:], axis=1)
        error, pull = np.exp(log_probs) - truth, (theta - start) / _WEIGHT_SPREAD**2
        gradient = np.r_[np.tensordot(error, opinions, 2), error.sum(0)]
        return pull @ (theta - start) / 2 - (truth * log_probs).sum(), gradient + pull

    bounds = [(0, None)] * experts + [(None, None)] * len(present)
    theta = minimize(objective, start, jac=True, bounds=bounds).x
    bias[present] = theta[experts:]
    return theta[:experts].astype(np.float32), bias
