"""What the teachers' answers say about a row's class, given how reliable the labels show them."""

import numpy as np
from scipy.special import softmax

from kdjax.teachers.answers import Answers

# Before any label, a teacher is most likely good, but may well be useless.
_LEVELS = np.array([0.0, 0.25, 0.5, 0.7, 0.85, 0.93, 0.97, 0.99, 0.999])
_PRIOR = np.array([0.2, 0.02, 0.03, 0.05, 0.1, 0.15, 0.15, 0.15, 0.15])
# With no label at all, teachers are believed; short of 1, so that a flat contradiction is a tie.
_UNJUDGED = 1 - 1e-7


def reliabilities(teachers: Answers, labels: np.ndarray) -> np.ndarray:
    """For each teacher, the expected share of its answers that are more than noise."""
    if (labels < 0).all():
        return np.full(len(teachers.columns), _UNJUDGED)
    expected = []
    for probs, classes in zip(teachers.own(), teachers.columns, strict=True):
        answered = probs.any(1)
        if not answered.any() or np.ptp(probs[answered], axis=0).max() < 1e-6:
            expected.append(0.0)  # an answer that never changes says nothing about any row
            continue
        rows = np.flatnonzero(np.isin(labels, classes) & answered)
        lift = probs[rows, np.searchsorted(classes, labels[rows])] * len(classes)
        fit = np.log(_LEVELS * lift[:, None] + 1 - _LEVELS).sum(0)
        expected.append(softmax(np.log(_PRIOR) + fit) @ _LEVELS)
    return np.array(expected)


def evidence(teachers: Answers, reliability: np.ndarray) -> np.ndarray:
    """`[rows, C]`: the log of how much the answers raise the odds of each class.

    A teacher speaks only of its own classes: it leaves the odds of any other as they were.
    """
    total = np.zeros((len(teachers.probs), teachers.num_classes), np.float32)
    for probs, classes, share in zip(teachers.own(), teachers.columns, reliability, strict=True):
        lift = np.where(probs.any(1, keepdims=True), probs * len(classes), 1)
        total[:, classes] += np.log(share * lift + (1 - share))
    return total
