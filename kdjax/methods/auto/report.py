"""What the inferred classes say about the teachers, and about the next rows to label."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.cluster import kmeans_plusplus

from kdjax.teachers.answers import Answers

_SUGGESTIONS = 20


class Report(NamedTuple):
    """What method "auto" found.

    Attributes:
        trust: For each teacher and class, the mean probability that the teacher gives the class
            on rows believed to be of it. It is 0 for a class that the teacher does not know.
        label_next: Up to 20 unlabelled rows of `x`, in doubt and unlike one another; the most
            doubtful first.
    """

    trust: pd.DataFrame
    label_next: np.ndarray


def mean_trust(teachers: Answers, beliefs: np.ndarray) -> np.ndarray:
    """`[K, C]`: dkdHTL's consistency score, with `beliefs` in place of the labels."""
    trust = np.zeros(teachers.class_mask.shape)
    for row, probs, classes in zip(trust, teachers.own(), teachers.columns, strict=True):
        weights = beliefs[:, classes] * probs.any(1, keepdims=True)
        row[list(classes)] = (weights * probs).sum(0) / (weights.sum(0) + 1e-12)
    return trust


def worth_labelling(points: np.ndarray, beliefs: np.ndarray) -> np.ndarray:
    doubt = 1 - beliefs.max(1)
    candidates = min(max(2 * _SUGGESTIONS, len(doubt) // 20), np.count_nonzero(doubt > 0))
    rows = np.argsort(-doubt, kind="stable")[:candidates]
    if len(rows) <= _SUGGESTIONS:
        return rows
    _, spread_out = kmeans_plusplus(
        points[rows], _SUGGESTIONS, sample_weight=doubt[rows], random_state=0
    )
    return rows[np.unique(spread_out)]
