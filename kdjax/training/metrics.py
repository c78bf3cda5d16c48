"""Validation metrics, and scoring many runs by them at once."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import chex
import numpy as np
from scipy.special import log_softmax

from kdjax.errors import InputError
from kdjax.problem.splits import Validation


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


def check_defined(metric: str, validation: Validation | None) -> None:
    if validation and metric in ("auroc", "auprc") and len(set(validation.labels)) < 2:
        raise InputError(f"{metric} needs validation rows of two or more classes.")


def reported(metric: str) -> list[str]:
    """The scores of a sweep that chooses by `metric`."""
    return list(dict.fromkeys(["accuracy", "log_loss", metric]))


def score(
    logits_of: Callable[[np.ndarray], np.ndarray],
    validations: Sequence[Validation | None],
    metric: str,
    rows_a_call: int,
) -> dict[str, np.ndarray]:
    """Each run's scores; NaN for a run that has no validation rows or no finite logits.

    `logits_of` takes the indices `[runs, rows_a_call]` of each run's own rows.
    """
    scores = {name: np.full(len(validations), np.nan) for name in reported(metric)}
    if not (distinct := [held for held in dict.fromkeys(validations) if held]):
        return scores
    calls = -(-max(len(held.rows) for held in distinct) // rows_a_call)
    index = np.zeros((len(validations), calls * rows_a_call), np.int32)
    for run, held in enumerate(validations):
        if held:
            index[run, : len(held.rows)] = held.rows
    logits = np.concatenate([logits_of(part) for part in np.split(index, calls, 1)], 1)
    chex.assert_shape(logits, (*index.shape, None))
    for held in distinct:
        own = logits[:, : len(held.rows)]
        runs = np.array([other is held for other in validations]) & np.isfinite(own).all((1, 2))
        if runs.any():
            for name in scores:
                scores[name][runs] = METRICS[name].score(own[runs], held.labels)
    return scores
