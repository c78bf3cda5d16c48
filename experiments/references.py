"""Yardsticks for `auto`: the labels with no teacher, perfect trust, and every true label."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from flax import struct
from jax import Array
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from kdjax import Batch, losses
from kdjax.geometry.convolutions import RandomConvolutions
from kdjax.methods import Method, Problem, Targets, Trained
from kdjax.models import Outputs
from kdjax.problem.rows import as_rows
from kdjax.problem.scaling import fit_scaling


class PerfectTrust(Method):
    """Distils the mean of the teachers that know each row's true class, which it is told."""

    truth: tuple[Any, ...] = struct.field(pytree_node=False, default=(), repr=False)

    def true_classes(self, problem: Problem) -> np.ndarray:
        return np.array([problem.classes.index(self.truth[row]) for row in problem.rows], np.int32)

    def prepare(self, problem: Problem, earlier: Sequence[Trained]) -> Targets:
        knows = problem.teachers.class_mask.T[self.true_classes(problem)]
        trust = knows / knows.sum(1, keepdims=True)
        return Targets(np.asarray(losses.amalgamate(problem.teachers.dense(), trust)))

    def loss(self, outputs: Outputs, extra: Any, batch: Batch) -> Array:
        return losses.label_loss(outputs.logits, batch.targets)


class AllLabels(PerfectTrust):
    """Trains on every row's true class: the most that this student can get from any targets."""

    def prepare(self, problem: Problem, earlier: Sequence[Trained]) -> Targets:
        return Targets(self.true_classes(problem))


def labels_alone(x: Any, y: np.ndarray, pool: np.ndarray, labelled: np.ndarray, seed: int) -> Any:
    """Predicts every row by logistic regression on the series and on random convolutions of it.

    The unlabelled rows of `pool` only set the scales.
    """
    rows = as_rows(x)
    lengths, scaling = (
        rows.filled_lengths(),
        fit_scaling(rows, pool, per_feature=rows.values.ndim > 2),
    )
    series = scaling(rows.values).reshape(*rows.values.shape[:2], -1)
    convolve = RandomConvolutions(series[pool], lengths[pool], kernels=1000, seed=seed)
    features = np.hstack([convolve(series, lengths), series.reshape(len(series), -1)])
    features = StandardScaler().fit(features[pool]).transform(features)
    return LogisticRegression(max_iter=1000).fit(features[labelled], y[labelled]).predict(features)
