"""Scoring a group of runs between chunks, and keeping each one's best weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kdjax.training.metrics import METRICS
from kdjax.training.program import Feeder
from kdjax.training.trained import rows_a_call


class Validation(NamedTuple):
    """Held-out rows, as indices into the shared rows, and their labels."""

    rows: np.ndarray
    labels: np.ndarray


class Best(NamedTuple):
    """For each run of a group, its best weights so far, and their step and scores."""

    weights: Any
    step: np.ndarray
    scores: dict[str, np.ndarray]


def metric_names(metric: str) -> list[str]:
    return list(dict.fromkeys(["accuracy", "log_loss", metric]))


def score(
    feeder: Feeder,
    variables: Any,
    validations: Sequence[Validation | None],
    row_shape: tuple[int, ...],
    metric: str,
) -> dict[str, np.ndarray]:
    """Each run's scores; NaN for a run that has no validation rows or no finite logits."""
    scores = {name: np.full(len(validations), np.nan) for name in metric_names(metric)}
    distinct = {id(held): held for held in validations if held is not None}
    if not distinct:
        return scores
    longest = max(len(held.rows) for held in distinct.values())
    size = min(longest, rows_a_call((longest, *row_shape)))
    index = np.zeros((len(validations), -(-longest // size) * size), np.int32)
    for run, held in enumerate(validations):
        if held is not None:
            index[run, : len(held.rows)] = held.rows
    parts = [feeder.logits(variables, part) for part in np.split(index, index.shape[1] // size, 1)]
    logits = np.concatenate(jax.device_get(parts), axis=1)
    for held in distinct.values():
        own = logits[:, : len(held.rows)]
        runs = np.array([other is held for other in validations]) & np.isfinite(own).all((1, 2))
        if runs.any():
            for name in scores:
                scores[name][runs] = METRICS[name].score(own[runs], held.labels)
    return scores


def keep_best(best: Best | None, latest: Best, metric: str) -> Best:
    """Ties go to the later weights, and so does a run with nothing to compare."""
    best = best or latest
    sign = METRICS[metric].sign
    worse = sign * latest.scores[metric] < sign * best.scores[metric]
    step, scores = jax.tree.map(lambda old, new: np.where(worse, old, new), best[1:], latest[1:])
    return Best(_choose(worse, best.weights, latest.weights), step, scores)


@jax.jit
def _choose(first: Any, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda a, b: jax.vmap(jnp.where)(first, a, b), a, b)
