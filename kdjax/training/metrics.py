"""Validation metrics, for many runs at once."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_softmax

from kdjax.errors import InputError


class Metric(NamedTuple):
    """`score` takes logits `[runs, rows, classes]` and labels; `sign` is +1 if more is better."""

    score: Callable[[np.ndarray, np.ndarray], np.ndarray]
    sign: int


def _accuracy(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return (logits.argmax(-1) == labels).mean(-1)


def _log_loss(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return -log_softmax(logits, axis=-1)[:, np.arange(len(labels)), labels].mean(-1)


def _ranking(name: str, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Of two classes the second is the positive one; more are averaged, one against the rest."""
    from sklearn import metrics

    positives = [1] if logits.shape[-1] == 2 else np.unique(labels)
    score = getattr(metrics, name)
    log_probs = log_softmax(logits.astype(np.float64), axis=-1)
    return np.mean([[score(labels == c, run[:, c]) for c in positives] for run in log_probs], 1)


METRICS = {
    "accuracy": Metric(_accuracy, +1),
    "log_loss": Metric(_log_loss, -1),
    "auroc": Metric(functools.partial(_ranking, "roc_auc_score"), +1),
    "auprc": Metric(functools.partial(_ranking, "average_precision_score"), +1),
}


def metric_name(metric: str) -> str:
    name = str(metric).lower().replace(" ", "_").replace("-", "_")
    if name not in METRICS:
        raise InputError(f"Unknown metric {metric!r}. Use {', '.join(METRICS)}.")
    return name


def check_defined(metric: str, validation: Any) -> None:
    if validation and metric in ("auroc", "auprc") and len(set(validation.labels)) < 2:
        raise InputError(f"{metric} needs validation rows of two or more classes.")
