"""From a problem to a soft target for each row."""

import numpy as np
import pandas as pd
from scipy.special import softmax

from kdjax.inference import embedding, posterior, reliability, report
from kdjax.rows import Rows
from kdjax.training import Problem, Targets

_SOFT_SHARE = 0.5
# With no label to judge them by, teachers are believed; short of 1, so a flat contradiction ties.
_UNJUDGED = 1 - 1e-7


def build(problem: Problem) -> Targets:
    labels, labelled, classes = problem.labels, problem.labelled, len(problem.classes)
    evidence = np.zeros((len(labels), classes), np.float32)
    views, reliable, teachers = [], np.zeros(0), None
    if problem.teacher_names:
        teachers = problem.teachers
        reliable = reliability.reliabilities(teachers, labels)
        if not labelled.any():
            reliable[:] = _UNJUDGED
        evidence = reliability.evidence(teachers, reliable)
        views = embedding.of_teachers(teachers.own(), reliable)

    where = None
    if teachers and not labelled.any():
        probs = softmax(np.where(teachers.class_mask.any(0), evidence, -np.inf), axis=1)
        where = teachers.answered.any(1)
    elif teachers or not labelled.all():
        rows = Rows(problem.x, problem.lengths)
        views += embedding.of_rows(rows, problem.scaling, sequential=problem.sequential)
        probs = posterior.infer(np.hstack(views), evidence, labels)
    else:
        probs = evidence  # labels alone, on every row: nothing is left to infer

    beliefs = np.where(labelled[:, None], labels[:, None] == np.arange(classes), probs)
    trust = report.mean_trust(teachers, beliefs) if teachers else np.zeros((0, classes))
    found = report.Report(
        pd.DataFrame(trust, list(problem.teacher_names), list(problem.classes)),
        problem.rows[report.worth_labelling(np.hstack([*views, beliefs]), beliefs)],
    )
    # A label is one draw from a row's probabilities, so a good teacher has something to add to it.
    soft = np.float32(_SOFT_SHARE * reliable.max(initial=0))
    return Targets(beliefs + soft * (probs - beliefs), where, report=found)
