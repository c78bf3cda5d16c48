"""Validation metrics, and scoring many runs by them at once."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import chex
import numpy as np
from scipy.special import log_softmax, softmax

from kdjax.errors import InputError
from kdjax.problem.splits import Validation
from kdjax.teachers.answers import Answers

#: The user's own metric, from class indices `[rows]` and probabilities `[rows, classes]`.
ScoreFunction: TypeAlias = Callable[[np.ndarray, np.ndarray], float]


@dataclasses.dataclass(frozen=True, eq=False)
class Asked(Validation):
    """Held-out rows about which the teachers were asked."""

    teachers: Answers


class Metric(NamedTuple):
    """A score of held-out rows.

    Attributes:
        score: Takes logits `[runs, rows, classes]` and the labels, and gives a number a run.
            It is None for agreement, which takes the teachers' answers instead.
        sign: +1 if more is better, and otherwise -1.
        source: The user's function, if it is theirs.
    """

    name: str
    score: Callable[[np.ndarray, np.ndarray], np.ndarray] | None
    sign: int = +1
    source: ScoreFunction | None = None

    @property
    def asks_teachers(self) -> bool:
        return self.score is None

    @property
    def column(self) -> str:
        return f"val_{self.name}"

    @property
    def reported(self) -> list["Metric"]:
        """The scores of a sweep that chooses by this one."""
        return list(dict.fromkeys([METRICS["accuracy"], METRICS["log_loss"], self]))

    def __call__(self, logits: np.ndarray, held: Validation) -> np.ndarray:
        """Each run's score, over the rows that have what it needs; NaN if none has."""
        if self.score is None:
            assert isinstance(held, Asked)
            agreed, answered = agreements(logits, held.teachers)
            return agreed.sum(-1) / (answered.sum() or np.nan)
        if not (labelled := held.labels >= 0).any():
            return np.full(len(logits), np.nan)
        return self.score(logits if labelled.all() else logits[:, labelled], held.labels[labelled])


def agreements(scores: np.ndarray, teachers: Answers) -> tuple[np.ndarray, np.ndarray]:
    """For each teacher, on how many rows a student agrees with it, and how many it answered.

    The student's logits or probabilities are `[..., rows, classes]`. It agrees if, of the classes
    that the teacher knows, it picks one that the teacher finds likeliest.
    """
    agreed = []
    for probs, classes in zip(teachers.own(), teachers.columns, strict=True):
        picked = probs[np.arange(len(probs)), scores[..., list(classes)].argmax(-1)]
        agreed.append(((picked == probs.max(1)) & (picked > 0)).sum(-1))
    return np.stack(agreed, -1), teachers.answered.sum(0)


def _accuracy(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return (logits.argmax(-1) == labels).mean(-1)


def _log_loss(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return -log_softmax(logits, axis=-1)[:, np.arange(len(labels)), labels].mean(-1)


def _counts(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each class, each run's right picks and all its picks, and the class's rows."""
    count = functools.partial(np.bincount, minlength=logits.shape[-1])
    picks = logits.argmax(-1)
    right = np.stack([count(run[run == labels]) for run in picks])
    return right, np.stack([count(run) for run in picks]), count(labels)


def _balanced_accuracy(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    right, _, rows = _counts(logits, labels)
    return (right[:, rows > 0] / rows[rows > 0]).mean(-1)


def _macro_f1(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Over the classes that are some row's label or pick, as in scikit-learn."""
    right, picked, rows = _counts(logits, labels)
    return np.mean(2 * right / np.maximum(picked + rows, 1), -1, where=picked + rows > 0)


def _ranking(name: str, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Of two classes the second is the positive one; more are averaged, one against the rest."""
    from sklearn import metrics

    positives = [1] if logits.shape[-1] == 2 else np.unique(labels)
    score = getattr(metrics, name)
    log_probs = log_softmax(logits.astype(np.float64), axis=-1)
    return np.mean([[score(labels == c, run[:, c]) for c in positives] for run in log_probs], 1)


METRICS = {
    metric.name: metric
    for metric in (
        Metric("accuracy", _accuracy),
        Metric("log_loss", _log_loss, -1),
        Metric("auroc", functools.partial(_ranking, "roc_auc_score")),
        Metric("auprc", functools.partial(_ranking, "average_precision_score")),
        Metric("macro_f1", _macro_f1),
        Metric("balanced_accuracy", _balanced_accuracy),
        Metric("agreement", None),
    )
}


def as_metric(metric: str | ScoreFunction) -> Metric:
    if callable(metric):
        return _users_own(metric)
    name = str(metric).lower().replace(" ", "_").replace("-", "_")
    name = "macro_f1" if name == "f1_macro" else name  # scikit-learn's name for it
    if name not in METRICS:
        raise InputError(f"Unknown metric {metric!r}. Use {', '.join(METRICS)} or a function.")
    return METRICS[name]


def _users_own(function: ScoreFunction) -> Metric:
    """As in scikit-learn, a name that ends in "loss" or "error" says that less is better."""

    def score(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        probs = softmax(logits.astype(np.float64), axis=-1)
        return np.array([float(function(labels.copy(), run)) for run in probs])

    name = getattr(getattr(function, "func", function), "__name__", "")
    sign = -1 if name.endswith(("loss", "error")) else +1
    name = f"own_{name}" if name in METRICS else name if name.isidentifier() else "score"
    return Metric(name, score, sign, function)


def check_defined(metric: Metric, held: Validation | None, classes: int) -> None:
    """Refuses a metric that would fail on these rows, at the first check or after the last."""
    if held is None:
        return
    if metric.name in ("auroc", "auprc") and len(set(held.labels) - {-1}) < 2:
        raise InputError(f"{metric.name} needs held-out rows of two or more classes.")
    if metric.source is not None:
        try:
            metric(np.random.default_rng(0).normal(size=(1, len(held.labels), classes)), held)
        except (TypeError, ValueError) as error:
            raise InputError(
                "A metric must take class indices [rows] and probabilities [rows, classes], and "
                f"return a number. On a trial, {metric.name} raised: {error}"
            ) from error


def score(
    logits_of: Callable[[np.ndarray], np.ndarray],
    validations: Sequence[Validation | None],
    metrics: Sequence[Metric],
    rows_a_call: int,
) -> np.ndarray:
    """`[runs, metrics]`; NaN for a run that has no validation rows or no finite logits.

    `logits_of` takes the indices `[runs, rows_a_call]` of each run's own rows.
    """
    scores = np.full((len(validations), len(metrics)), np.nan)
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
            scores[runs] = np.transpose([metric(own[runs], held) for metric in metrics])
    return scores
