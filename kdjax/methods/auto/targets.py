"""From a problem to a soft target for each row."""

import numpy as np
import pandas as pd
from scipy.special import softmax
from scipy.stats import entropy

from kdjax.methods.auto import embedding, posterior, reliability, report
from kdjax.problem.rows import Rows
from kdjax.training.stage import Problem, Targets

_SOFT_SHARE = 0.5


def build(problem: Problem) -> Targets:
    labels, labelled, classes = problem.labels, problem.labelled, len(problem.classes)
    teachers = problem.teachers if problem.teacher_names else None
    # With no label there is nothing to spread; with all and no teacher, nothing to infer.
    infers = labelled.any() and (teachers is not None or not labelled.all())

    views, reliable, evidence = [], np.zeros(0), np.zeros((len(labels), classes), np.float32)
    if infers:
        rows = Rows(problem.lazy_x, problem.lengths)
        views = embedding.of_rows(rows, problem.scaling, sequential=problem.sequential)
    if teachers:
        reliable = reliability.reliabilities(teachers, labels)
        evidence = reliability.evidence(teachers, reliable)
        views += embedding.of_teachers(teachers.own(), reliable, views)

    probs, where = evidence, None
    if infers:
        probs = posterior.infer(np.hstack(views), evidence, labels)
    elif teachers:
        probs = softmax(np.where(teachers.class_mask.any(0), evidence, -np.inf), axis=1)
        where = teachers.answered.any(1)

    beliefs = np.where(labelled[:, None], labels[:, None] == np.arange(classes), probs)
    trust = report.mean_trust(teachers, beliefs) if teachers else np.zeros((0, classes))
    found = report.Report(
        pd.DataFrame(trust, list(problem.teacher_names), list(problem.classes)),
        problem.rows[report.worth_labelling(np.hstack([*views, beliefs]), beliefs)],
    )
    soft = _SOFT_SHARE * reliable.max() * _unexplained(probs, labels) ** 2 if teachers else 0
    return Targets(beliefs + np.float32(soft) * (probs - beliefs), where, report=found)


def _unexplained(probs: np.ndarray, labels: np.ndarray) -> float:
    """The share of the labels' entropy that `probs` leaves.

    Where it is large, as with a risk, a label is one noisy draw, and a good teacher adds to it.
    """
    rows = np.flatnonzero(labels >= 0)
    if not (whole := entropy(np.bincount(labels[rows])) if len(rows) else 0):
        return 0
    return min(1, -np.log(probs[rows, labels[rows]] + 1e-9).mean() / whole)
