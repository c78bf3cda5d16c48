"""How a run's student and teachers do on each class. No teacher is asked anything."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from kdjax.models.trained import Trained
from kdjax.problem import lazy
from kdjax.training.runs import Run
from kdjax.training.stage import Data


def student_accuracy(student: Trained, run: Run, data: Data) -> pd.DataFrame:
    """The `rows` and `accuracy` of each class: of validation rows, or else of labelled ones."""
    labelled = run.problem.labelled
    index, labels = run.validation or (run.problem._index[labelled], run.problem.labels[labelled])
    values, lengths = data.rows
    x = lazy.subset(values, index, values.dtype)
    right = student.logits(x, None if lengths is None else lengths[index]).argmax(1) == labels
    rows = np.bincount(labels, minlength=len(data.classes))
    return pd.DataFrame({"rows": rows, "accuracy": _mean_by_class(right, labels, data)})


def teacher_accuracy(run: Run, data: Data) -> pd.DataFrame:
    """`[classes, teachers]`: how often a teacher's likeliest class is the label."""
    means = [
        _mean_by_class(classes[probs.argmax(1)] == labels, labels, data)
        for probs, classes, labels in _answers(run, data)
    ]
    return pd.DataFrame(np.transpose(means), columns=list(data.teacher_names))


def probability_on_label(run: Run, data: Data) -> pd.DataFrame:
    """`[classes, teachers]`: the mean probability that a teacher gives the label."""
    means = [
        _mean_by_class(probs[classes == labels[:, None]], labels, data)
        for probs, classes, labels in _answers(run, data)
    ]
    return pd.DataFrame(np.transpose(means), columns=list(data.teacher_names))


def _answers(run: Run, data: Data) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Each teacher's probabilities, classes and labels, on answered rows of its own classes."""
    assert data.answers is not None
    labelled = run.problem.labelled
    answers, labels = data.answers.take(run.problem._index[labelled]), run.problem.labels[labelled]
    for probs, classes in zip(answers.own(), answers.columns, strict=True):
        rows = probs.any(1) & np.isin(labels, classes)
        yield probs[rows], np.array(classes), labels[rows]


def _mean_by_class(values: np.ndarray, labels: np.ndarray, data: Data) -> np.ndarray:
    means = pd.Series(values, dtype=float).groupby(labels).mean()
    return means.reindex(range(len(data.classes))).to_numpy()
