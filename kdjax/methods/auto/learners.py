"""The structure's learners, taught by answers or by labels, and weighed on held-out rows."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import softmax

from kdjax.geometry.embedding import shuffled
from kdjax.geometry.simplex import choices, leaders, with_labels
from kdjax.geometry.structure import Structure
from kdjax.methods.auto.calibration import fit_weights, kappa
from kdjax.methods.auto.committee import Committee

_FOLDS = 5
#: Of the near, far and linear learners, where there is no teacher to measure them against.
_WEIGHTS_ALONE = np.array([0.0, 1.5, 0.3])
_SPREAD_ALONE = 0.5
#: Of the teachers' weight, and of the three learners'.
_SPREADS = np.array([0.5, 0.3, 0.3, 0.3])
_BIAS_SPREAD = 0.3
#: The share of labels that are random: for the first pass, as a prior, and that prior's worth.
_FIRST_NOISE, _PRIOR_NOISE, _PRIOR_LABELS = 0.2, 0.05, 10


class Learners(NamedTuple):
    """Opinions, `[rows, C, E]`, with a weight each and a bias a class."""

    opinions: np.ndarray
    weights: np.ndarray
    bias: np.ndarray

    def scores(self, bias_kept: float = 1.0) -> np.ndarray:
        return self.opinions @ self.weights + bias_kept * self.bias

    def taught_again(self, structure: Structure, examples: np.ndarray) -> Self:
        return self._replace(opinions=held_out(structure, balanced(examples)))

    def kappas(self, chosen: np.ndarray) -> list[float]:
        """How well each opinion, and last their sum, predicts the rows with a `chosen` class."""
        rows = chosen.any(1)
        opinions = *np.moveaxis(self.opinions, -1, 0), self.scores()
        chosen = chosen[rows]
        return [max(1e-3, kappa(chosen, leaders(opinion[rows]))[0]) for opinion in opinions]

    def are_outclassed(self, chosen: np.ndarray) -> bool:
        """Whether the near and linear learners each agree more with `chosen` than with the other.

        Of three witnesses, the one who is left out of the worst pair is the most reliable.
        """
        near, _, linear, _ = self.kappas(chosen)
        opinions = self.opinions[chosen.any(1)]
        between, _ = kappa(leaders(opinions[..., 0]), leaders(opinions[..., 2]))
        return between < min(near, linear)

    def graph_leads(self, chosen: np.ndarray) -> bool:
        """Whether the near or far learner beats the linear one by more than chance."""
        near, far, linear, _ = self.kappas(chosen)
        return bool(max(near, far) - linear > np.sqrt(2 * max(1 - linear, 0) / chosen.sum()))

    def share_of_first(self, rows: np.ndarray) -> float:
        """The first opinion's share in the variance of the scores of `rows`."""
        scores = self.scores()[rows]
        scores -= scores.mean(1, keepdims=True)
        first = self.weights[0] * self.opinions[rows, :, 0]
        return float(np.clip(np.sum(first * scores) / (np.sum(scores**2) + 1e-9), 0, 1))


#: Weighs the opinions, given some held-out rows and their labels' likelihood under each class.
Weigh = Callable[[np.ndarray, np.ndarray, np.ndarray], Learners]


def taught_by(structure: Structure, chosen: np.ndarray) -> Learners:
    """Taught each row's `chosen` class, and weighed to predict it. A row of zeros has none."""
    opinions, rows = held_out(structure, balanced(chosen)), np.flatnonzero(chosen.any(1))
    return Learners(opinions, *fit_weights(opinions, rows, chosen[rows] > 0))


def balanced(examples: np.ndarray) -> np.ndarray:
    """With classes weighted alike, but for rare ones, which would then claim too many rows."""
    return examples / np.maximum(examples.sum(0) / examples.sum(0).mean(), 0.5)


def held_out(structure: Structure, examples: np.ndarray) -> np.ndarray:
    return structure.opinions(examples, shuffled(len(examples)) % _FOLDS)


def taught_by_labels(structure: Structure, labels: np.ndarray, classes: int) -> Learners:
    def weigh(opinions: np.ndarray, held: np.ndarray, likelihood: np.ndarray) -> Learners:
        priors = _WEIGHTS_ALONE, _SPREAD_ALONE, _SPREAD_ALONE
        return Learners(opinions, *fit_weights(opinions, held, likelihood, *priors))

    return _allowing_for_noise(
        structure, labels, np.zeros((len(labels), classes), np.float32), weigh
    )


def beside_teachers(
    structure: Structure,
    labels: np.ndarray,
    committee: Committee,
    pooled: np.ndarray,
    evidence: float,
) -> Learners:
    """The teachers' `pooled` scores as the first opinion, and then the learners of the labels.

    A few labels cannot vouch for the learners. The teachers can, on every row that they answer,
    so that sets the prior weights. Held-out labels, each counting for `evidence`, then move them.
    """
    answered, has_label = committee.answered, np.isin(np.arange(pooled.shape[1]), labels)
    untaught = has_label & ~committee.answers.class_mask.any(0)
    claims = (committee.claims() | untaught)[answered]
    covered = committee.probs[answered].mean(0) @ has_label

    def weigh(opinions: np.ndarray, held: np.ndarray, likelihood: np.ndarray) -> Learners:
        priors = (
            np.r_[1, covered**2 * _earned(opinions, answered, claims)],
            _SPREADS,
            _BIAS_SPREAD * has_label + untaught,
        )
        opinions = np.dstack([pooled, opinions])
        return Learners(opinions, *fit_weights(opinions, held, likelihood, *priors, evidence))

    # The teachers' choices stand in for the labels of a class that has none.
    stand_ins = choices(committee.probs) * committee.probs**2 * ~has_label
    return _allowing_for_noise(structure, labels, stand_ins, weigh)


def _earned(opinions: np.ndarray, rows: np.ndarray, claims: np.ndarray) -> np.ndarray:
    """The weights that best foresee the `claims` about `rows`, shrunk if they do so poorly."""
    weights, bias = fit_weights(opinions, np.flatnonzero(rows), claims)
    guesses = leaders((opinions @ weights + bias)[rows])
    chance = guesses.mean(0) @ claims.mean(0)
    skill = max(0, (guesses * claims).sum(1).mean() - chance) / max(1 - chance, 1e-4)
    return skill**2 * weights


def _allowing_for_noise(
    structure: Structure, labels: np.ndarray, stand_ins: np.ndarray, weigh: Weigh
) -> Learners:
    """Teaches the learners the labels twice, with every class weighted alike.

    The first pass allows for many wrong labels, and finds how many and which. The second gives
    each label the weight of its chance of being right.
    """
    classes, labelled = stand_ins.shape[1], np.flatnonzero(labels >= 0)
    counts = np.bincount(labels[labelled], minlength=classes)
    held = labelled[counts[labels[labelled]] > 1]  # never a class's only label
    held = held[np.argsort(pd.factorize(labels[held])[0], kind="stable")]
    folds = np.full(len(labels), -1)
    folds[held] = np.arange(len(held)) % _FOLDS

    def examples(wrong: np.ndarray | float) -> np.ndarray:
        weights = with_labels(stand_ins, labels)
        weights[held, labels[held]] -= wrong
        weights *= counts[counts > 0].mean() / (weights.sum(0) + 1e-9)
        return weights

    def teach(wrong: np.ndarray | float, noise: float) -> Learners:
        likelihood = np.full((len(held), classes), noise / classes, np.float32)
        likelihood[np.arange(len(held)), labels[held]] += 1 - noise
        return weigh(structure.opinions(examples(wrong), folds), held, likelihood)

    if not len(held):
        return teach(0, _FIRST_NOISE)
    scores, noise = teach(0, _FIRST_NOISE).scores()[held], _PRIOR_NOISE
    expected = softmax(scores, axis=1)[np.arange(len(held)), labels[held]]
    for _ in range(20):
        wrong = noise / (noise + classes * (1 - noise) * expected)
        noise = float(wrong.sum() + _PRIOR_LABELS * _PRIOR_NOISE) / (len(held) + _PRIOR_LABELS)
    return teach(wrong, noise)
