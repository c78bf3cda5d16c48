"""Rows of class probabilities, in which a row of zeros says nothing."""

import numpy as np


def normalised(weights: np.ndarray) -> np.ndarray:
    """Rows that sum to 1, or stay zeros."""
    total = weights.sum(1, keepdims=True, dtype=np.float32)
    return weights / np.where(total > 0, total, 1)


def choices(probs: np.ndarray) -> np.ndarray:
    """One vote a row for its likeliest class. A tie shares it, and a row of zeros has none."""
    most = probs.max(1, keepdims=True)
    return normalised(probs == np.where(most > 0, most, np.nan))


def leaders(scores: np.ndarray) -> np.ndarray:
    """One vote a row for its highest score. A tie shares it."""
    return normalised(scores == scores.max(1, keepdims=True))


def with_labels(probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`probs`, but one-hot where a row has a label."""
    return np.where(labels[:, None] >= 0, labels[:, None] == np.arange(probs.shape[1]), probs)
