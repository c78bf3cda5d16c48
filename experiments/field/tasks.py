"""The tasks: rows, their true classes, and what some teachers say of them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from experiments import datasets
from experiments.datasets import Rows
from experiments.datasets.cache import cached
from kdjax.models import LSTM, MLP, Model

#: Probabilities for each row, NaN where the teacher abstains, and the class of each column.
Said = tuple[np.ndarray, np.ndarray]

_POOL = 2000
_FOREST = ExtraTreesClassifier(60, random_state=0)
_LINEAR = make_pipeline(StandardScaler(), LogisticRegression(max_iter=300))


class Task(NamedTuple):
    """The student trains on the first `pool` rows, and is tested on the rest."""

    x: np.ndarray
    y: np.ndarray
    pool: int
    teachers: list[Said]
    student: Model = MLP()


def _deal(data: Rows, pool: int = _POOL, test: int = _POOL) -> tuple[Rows, Rows]:
    """Shuffled rows for the student, and the rest, which only its teachers see."""
    order = np.random.default_rng(0).permutation(len(data.y))
    own, private = np.split(order, [pool + test])
    return Rows(data.x[own], data.y[own]), Rows(data.x[private], data.y[private])


def _trained(
    model: BaseEstimator,
    private: Rows,
    x: np.ndarray,
    classes: Iterable[int] | None = None,
    rows: slice = slice(None),
) -> Said:
    """The answers about `x` of a model that learned `classes` from some `rows` of `private`."""
    seen, y = private.x[rows], private.y[rows]
    known = np.isin(y, y if classes is None else list(classes))

    def compute() -> dict[str, np.ndarray]:
        fitted = clone(model).fit(seen[known], y[known])
        return {"probs": fitted.predict_proba(x), "classes": fitted.classes_}

    inputs = [repr(model).encode(), *(array.tobytes() for array in (seen, y, known, x))]
    stored = cached("field-teacher", inputs, compute)
    return stored["probs"], stored["classes"]


def _hard(said: Said) -> Said:
    return np.eye(len(said[1]))[said[0].argmax(1)], said[1]


def _rules(votes: np.ndarray, classes: int) -> list[Said]:
    answers = np.vstack([np.eye(classes), np.full(classes, np.nan)])
    return [(answers[rule], np.arange(classes)) for rule in votes.T]


def _specialists(
    data: Rows, model: BaseEstimator, class_sets: Sequence[Iterable[int] | None], test: int = _POOL
) -> Task:
    own, private = _deal(data, test=test)
    return Task(*own, _POOL, [_trained(model, private, own.x, known) for known in class_sets])


def _mnist() -> Rows:
    x, y = datasets.load_mnist()[0]
    return Rows(x[:12_000].reshape(-1, 784) / np.float32(255), y[:12_000])


def _series(name: str) -> Rows:
    x, y = map(np.concatenate, zip(*datasets.load_series(name), strict=True))
    return Rows(x, y - 1)


def letter_forest() -> Task:
    return _specialists(datasets.load_letter(), _FOREST, [None])


def letter_partial() -> Task:
    return _specialists(datasets.load_letter(), _FOREST, [range(11), range(8, 19), range(16, 26)])


def adult_boosted() -> Task:
    boosted = HistGradientBoostingClassifier(random_state=0)
    return _specialists(datasets.load_adult(), boosted, [None])


def mnist_partial() -> Task:
    return _specialists(_mnist(), _FOREST, [range(3), range(3, 7), range(6, 10)])


def mnist_hard_labels() -> Task:
    """A linear model of 150 images, which only names a class."""
    own, private = _deal(_mnist())
    return Task(*own, _POOL, [_hard(_trained(_LINEAR, private, own.x, rows=slice(150)))])


def pedestrian_bad_member() -> Task:
    """Three models of 150 series each, and a confident one whose classes are misnamed."""
    own, private = _deal(_series("PED"), 1500, 1000)
    models = [_FOREST, _LINEAR, KNeighborsClassifier(3), GaussianNB()]
    *good, (probs, classes) = (
        _trained(model, private, own.x, rows=slice(150 * k, 150 * (k + 1)))
        for k, model in enumerate(models)
    )
    return Task(*own, 1500, [*good, (probs, np.roll(classes, 1))], LSTM(hidden=16))


def text_rules(name: Any) -> Task:
    train, test, votes = datasets.load_ruled_text(name)
    pool = np.random.default_rng(0).permutation(len(train.y))[:_POOL]
    rows = np.r_[pool, len(train.y) + np.arange(len(test.y))]
    x, y = (np.concatenate(parts)[rows] for parts in zip(train, test, strict=True))
    fires = (votes[pool] >= 0).any(0)
    return Task(x, y, len(pool), _rules(votes[rows][:, fires], y.max() + 1))


def news_zero_shot() -> Task:
    data, answers = datasets.load_ag_news()
    return Task(*data, _POOL, [(probs, np.arange(4)) for probs in answers])


def office(source: str, target: str) -> Task:
    """A linear model of one domain's ResNet-50 features teaches a linear student in another."""
    seen, features = (datasets.office31_features(domain) for domain in (source, target))
    names = np.unique(seen.y)
    distinct = np.unique(features.groups, return_index=True)[1]
    own, _ = _deal(Rows(features.x[distinct], np.searchsorted(names, features.y[distinct])))
    teacher = _trained(_LINEAR, Rows(seen.x, np.searchsorted(names, seen.y)), own.x)
    return Task(*own, round(0.6 * len(own.y)), [teacher], MLP(layers=0))


def devices_copied_member() -> Task:
    """A forest, a neighbours model and a shallow tree, which is given three times."""
    own, private = _deal(_series("ELEC"))
    models = [_FOREST, KNeighborsClassifier(), DecisionTreeClassifier(max_depth=4, random_state=0)]
    *good, weak = (
        _trained(model, private, own.x, rows=slice(1000 * k, 1000 * (k + 1)))
        for k, model in enumerate(models)
    )
    return Task(*own, _POOL, [*good, weak, weak, weak], LSTM(hidden=16))


def cancer_rules() -> Task:
    """For each of ten measurements, a rule for its top quarter and one for its bottom quarter."""
    own, private = _deal(Rows(*load_breast_cancer(return_X_y=True)), 270, 250)
    low, high = np.quantile(private.x[:, :10], [0.25, 0.75], axis=0)
    # A large measurement suggests a malignant tumour, which is class 0.
    votes = [np.where(own.x[:, :10] > high, 0, -1), np.where(own.x[:, :10] < low, 1, -1)]
    return Task(*own, 270, _rules(np.hstack(votes), 2))


def digits_hard_committee() -> Task:
    """Three models of 60 images each that only name a class, and a fourth that guesses."""
    own, private = _deal(Rows(*load_digits(return_X_y=True)), 900, 700)
    models = [DecisionTreeClassifier(random_state=0), GaussianNB(), KNeighborsClassifier(3)]
    teachers = [
        _hard(_trained(model, private, own.x, rows=slice(60 * k, 60 * (k + 1))))
        for k, model in enumerate(models)
    ]
    guesses = np.random.default_rng(0).integers(10, size=(len(own.y), 1))
    return Task(*own, 900, teachers + _rules(guesses, 10))


def trec_partial() -> Task:
    """Two linear models, each of four of the six kinds of question."""
    questions = datasets.load_ruled_text("trec")[0]
    return _specialists(questions, _LINEAR, [range(4), range(2, 6)], test=1000)


#: `auto` was developed on these.
DEVELOPMENT: dict[str, Callable[[], Task]] = {
    "Letter, a forest": letter_forest,
    "Letter, partial forests": letter_partial,
    "Adult, boosted trees": adult_boosted,
    "MNIST, partial forests": mnist_partial,
    "MNIST, hard labels": mnist_hard_labels,
    "Pedestrians, a bad member": pedestrian_bad_member,
    "YouTube, rules": functools.partial(text_rules, "youtube"),
    "TREC, rules": functools.partial(text_rules, "trec"),
    "AG News, zero-shot models": news_zero_shot,
    "Office-31, Amazon to webcam": functools.partial(office, "amazon", "webcam"),
}

#: Chosen before any result, and run only once the method is fixed. Do not develop on them.
SET_ASIDE: dict[str, Callable[[], Task]] = {
    "Breast cancer, rules": cancer_rules,
    "Digits, hard labels and a guesser": digits_hard_committee,
    "Devices, a copied member": devices_copied_member,
    "TREC, partial linear models": trec_partial,
    "Office-31, webcam to Amazon": functools.partial(office, "webcam", "amazon"),
}
