"""How a run's student and teachers do on each class. No teacher is asked anything."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from kdjax.models.trained import Trained
from kdjax.problem import lazy
from kdjax.problem.splits import Validation
from kdjax.sweeping.plan import Plan
from kdjax.training.runs import Run


def student_accuracy(student: Trained, run: Run, plan: Plan) -> pd.DataFrame:
    """The `rows` and `accuracy` of each class: of validation rows, or else of labelled ones."""
    labelled = run.problem.labelled
    held = run.validation or Validation(run.problem.index[labelled], run.problem.labels[labelled])
    index, labels = held.rows, held.labels
    values, lengths = plan.dataset.all_rows
    x = lazy.subset(values, index, values.dtype)
    right = student.logits(x, None if lengths is None else lengths[index]).argmax(1) == labels
    rows = np.bincount(labels, minlength=len(plan.classes))
    return pd.DataFrame({"rows": rows, "accuracy": _mean_by_class(right, labels, plan)})


def teacher_accuracy(run: Run, plan: Plan) -> pd.DataFrame:
    """`[classes, teachers]`: how often a teacher's likeliest class is the label."""
    means = [
        _mean_by_class(classes[probs.argmax(1)] == labels, labels, plan)
        for probs, classes, labels in _answers(run, plan)
    ]
    return pd.DataFrame(np.transpose(means), columns=list(plan.teacher_names))


def probability_on_label(run: Run, plan: Plan) -> pd.DataFrame:
    """`[classes, teachers]`: the mean probability that a teacher gives the label."""
    means = [
        _mean_by_class(probs[classes == labels[:, None]], labels, plan)
        for probs, classes, labels in _answers(run, plan)
    ]
    return pd.DataFrame(np.transpose(means), columns=list(plan.teacher_names))


def _answers(run: Run, plan: Plan) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Each teacher's probabilities, classes and labels, on answered rows of its own classes."""
    assert plan.answers is not None
    labelled = run.problem.labelled
    answers, labels = plan.answers.take(run.problem.index[labelled]), run.problem.labels[labelled]
    for probs, classes in zip(answers.own(), answers.columns, strict=True):
        rows = probs.any(1) & np.isin(labels, classes)
        yield probs[rows], np.array(classes), labels[rows]


def _mean_by_class(values: np.ndarray, labels: np.ndarray, plan: Plan) -> np.ndarray:
    means = pd.Series(values, dtype=float).groupby(labels).mean()
    return means.reindex(range(len(plan.classes))).to_numpy()
