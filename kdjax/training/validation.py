"""Scoring a group of runs between chunks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kdjax.models.trained import rows_a_call
from kdjax.training.metrics import METRICS
from kdjax.training.program import Feeder


class Validation(NamedTuple):
    """Held-out rows, as indices into the shared rows, and their labels."""

    rows: np.ndarray
    labels: np.ndarray


def metric_names(metric: str) -> list[str]:
    return list(dict.fromkeys(["accuracy", "log_loss", metric]))


def score(
    feeder: Feeder,
    variables: Any,
    validations: Sequence[Validation | None],
    largest: tuple[int, ...],
    metric: str,
) -> dict[str, np.ndarray]:
    """Each run's scores; NaN for a run that has no validation rows or no finite logits.

    `largest` is the shape of the most rows that the device can take at once.
    """
    scores = {name: np.full(len(validations), np.nan) for name in metric_names(metric)}
    distinct = {id(held): held for held in validations if held is not None}
    if not distinct:
        return scores
    longest = max(len(held.rows) for held in distinct.values())
    size = min(longest, largest[0], rows_a_call((longest, *largest[1:])))
    index = np.zeros((len(validations), -(-longest // size) * size), np.int32)
    for run, held in enumerate(validations):
        if held is not None:
            index[run, : len(held.rows)] = held.rows
    parts = np.split(index, index.shape[1] // size, 1)
    logits = np.concatenate([np.asarray(feeder.logits(variables, part)) for part in parts], 1)
    for held in distinct.values():
        own = logits[:, : len(held.rows)]
        runs = np.array([other is held for other in validations]) & np.isfinite(own).all((1, 2))
        if runs.any():
            for name in scores:
                scores[name][runs] = METRICS[name].score(own[runs], held.labels)
    return scores
