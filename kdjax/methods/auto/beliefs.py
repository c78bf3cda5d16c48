"""Each row's class, inferred in three steps: pool the teachers, add the labels, and smooth.

Each step starts from the one before, and moves as far as held-out predictions support. Scores
are log-probabilities, up to a constant a row.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import entr, expit, softmax

from kdjax.geometry.simplex import choices, leaders, normalised, with_labels
from kdjax.geometry.structure import Structure
from kdjax.methods.auto import learners
from kdjax.methods.auto.calibration import (
    SURE,
    agreement,
    bias_for,
    confidence,
    evened,
    log_lift,
    scale_to,
)
from kdjax.methods.auto.committee import Committee

_MOST_SHARPENING = 3
_SMOOTHING_ROUNDS = 4
_ODDS_OF_SMOOTHING = 10
_LEAST_SMOOTHING = 0.1
_MOST_UNASKED_TO_OUTVOTE = 0.25
_LEAST_LIKELIHOOD = 0.02
_FEW_ROWS_A_DIMENSION = 3


class Beliefs(NamedTuple):
    """What `infer` found.

    Attributes:
        probs: Each row's class probabilities. A labelled row is judged without its label.
        where: The rows to train on.
        committee: The teachers that count.
        teachers_say: Their share in `probs` before smoothing, beside the labels'.
        corrections: The probability that the labels are corrections of the teachers.
        covered: The rows that the teachers answer, or would if asked. Others keep a label whole.
    """

    probs: np.ndarray
    where: np.ndarray
    committee: Committee | None = None
    teachers_say: float = 0.0
    corrections: float = 0.0
    covered: np.ndarray | None = None

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """A labelled row keeps some of `probs`: more if teachers lead, and if labels are noisy.

        Where much of the labels' entropy is unexplained, as with a risk, a label is one noisy
        draw, and a good teacher's probability is the better target.
        """
        if (labels < 0).all() or self.covered is None:
            return with_labels(self.probs, labels)
        surprise = -_log_likelihoods(self.probs, labels).mean()
        whole = entr(np.bincount(labels[labels >= 0]) / np.sum(labels >= 0)).sum() + 1e-9
        unexplained = np.clip(surprise / whole, 0, 0.9)
        kept = float(self.teachers_say * (1 - self.corrections) * (1 + unexplained) / 2)
        share = np.float32(kept) * self.covered[:, None]
        return share * self.probs + (1 - share) * with_labels(self.probs, labels)


def infer(
    structure: Structure,
    everyone: Committee | None,
    labels: np.ndarray,
    classes: int,
    unasked: np.ndarray,
    shares: np.ndarray | None = None,
) -> Beliefs:
    """There is a label, or `everyone` has a teacher.

    Args:
        labels: -1 for an unlabelled row.
        unasked: The rows whose lack of an answer says nothing about them.
        shares: Those of the classes, if they are known.
    """
    labelled, has_label = labels >= 0, np.isin(np.arange(classes), labels)
    if not everyone:
        found = learners.taught_by_labels(structure, labels, classes)
        probs = softmax(np.where(has_label, found.scores(), -np.inf), axis=1)
        probs = _with_shares(probs, shares, ~unasked)
        known = with_labels(0 * probs, labels)
        return Beliefs(probs, _worth_training(structure, probs, labelled, found.graph_leads(known)))

    taught = choices(everyone.probs)
    found = learners.taught_by(structure, taught)
    committee, corrections, evidence = _judged(everyone, found, labels)
    if len(committee.members) < len(everyone.members):
        taught = choices(committee.probs)
        found = learners.taught_by(structure, taught)
    answered, say = committee.answered, 1.0
    possible = has_label | committee.answers.class_mask.any(0)
    scores = _pooled(committee, has_label)
    if shares is not None:
        scale = scale_to(scores[answered], SURE)
        scores += bias_for(shares * possible, softmax(scale * scores[~unasked], axis=1)) / scale
    if labelled.any():
        agreed = agreement(found.scores(), choices(committee.probs))
        del found  # With many classes, the learners' opinions are most of the memory.
        scores *= _face_value(committee, scores, agreed)
        found = learners.beside_teachers(structure, labels, committee, scores, evidence)
        scores, say = found.scores(), found.share_of_first(answered)

    chosen = leaders(scores) * answered[:, None]
    if labelled.any() or not np.array_equal(chosen, taught):
        del found
        found = learners.taught_by(structure, chosen)
    smoothed = scores
    if unasked.mean() < _MOST_UNASKED_TO_OUTVOTE:  # Among few answers, any would look like noise.
        smoothed = _smoothed(structure, scores, committee, found, labels)
    unchanged = smoothed is scores and shares is None and not labelled.any()
    if unchanged and len(committee.members) == 1:
        return Beliefs(committee.probs, answered, committee, say)

    def calibrated(scores: np.ndarray) -> np.ndarray:
        scores = np.where(possible, scores, -np.inf)
        return _calibrated(scores, committee.confidence, answered, labels, evidence)

    probs = calibrated(scores)
    if smoothed is not scores:
        probs = _blended(probs, calibrated(smoothed), answered, labels, evidence)
    probs = _with_shares(probs, shares, ~unasked)
    where = _worth_training(structure, probs, answered | labelled, found.graph_leads(chosen))
    return Beliefs(probs, where, committee, say, corrections, answered | unasked)


def _with_shares(probs: np.ndarray, shares: np.ndarray | None, rows: np.ndarray) -> np.ndarray:
    """Scales each class so that it has its share of `rows`. An impossible class stays so."""
    if shares is None:
        return probs
    return normalised(probs * np.exp(bias_for(shares * probs.any(0), probs[rows])))


def _judged(
    committee: Committee, found: learners.Learners, labels: np.ndarray
) -> tuple[Committee, float, float]:
    """The teachers that count, the chance that the labels are corrections, and a label's worth."""
    expected, labelled = softmax(found.scores(), axis=1), labels >= 0
    unaided = committee.judged(expected, labels, evidence=0)
    corrections = unaided.chance_of_corrections(expected, labels)
    evidence = (1 - corrections) * _typicality(expected, labelled)
    aided = committee.judged(expected, labels, evidence) if labelled.any() else unaided
    return aided, corrections, evidence


def _typicality(probs: np.ndarray, labelled: np.ndarray) -> float:
    """Under 1 if the labelled rows are more in doubt than chance explains, as suggested ones are.

    A teacher's errors on those say less about its answers elsewhere.
    """
    doubt = 1 - probs.max(1) + 1e-6
    if not labelled.any():
        return 1.0
    usual = doubt.mean() + 2 * doubt.std() / np.sqrt(labelled.sum())
    return float(min(1, usual / doubt[labelled].mean()))


def _pooled(committee: Committee, has_label: np.ndarray) -> np.ndarray:
    """The teachers' scores: stronger where more of them answer, and open to untaught classes."""
    untaught = has_label & ~committee.answers.class_mask.any(0)
    opening = np.outer(committee.answered, untaught) / np.float32(len(untaught))
    scores = log_lift(normalised(committee.probs + opening))
    if committee.lacks_a_generalist:
        scores[committee.answered] = evened(scores[committee.answered])
    return committee.strength[:, None] * scores


def _face_value(committee: Committee, scores: np.ndarray, agreed: float) -> float:
    """The scale at which the teachers are as sure as their agreement with the structure warrants.

    It is limited by what each teacher needs, so that a tie between rival teachers stays a tie.
    """
    each = scale_to(log_lift(committee.surest), (1 + agreed) / 2)
    together = scale_to(scores[committee.answered], agreed)
    return float(np.clip(together, each, _MOST_SHARPENING * each))


def _smoothed(
    structure: Structure,
    scores: np.ndarray,
    committee: Committee,
    found: learners.Learners,
    labels: np.ndarray,
) -> np.ndarray:
    """Lets other rows outvote a row's class, as far as disagreement is the row's fault.

    The learners' own errors grow with their reach, and noise in what they are taught does not.
    So their kappa, extrapolated from far through near to no reach, measures that noise.
    """
    answered, classes = committee.answered, scores.shape[1]
    chosen = leaders(scores) * answered[:, None]
    near, far, _, skill = found.kappas(chosen)
    disagreement = max(1 - agreement(found.scores(), chosen), 1e-3)
    noise = min(1, (1 - near**2 / far) / max(1 - skill, 1e-3))
    noise -= 2 / np.sqrt(disagreement * answered.sum())  # two standard errors
    # From 1 to 2. Among many classes, a few tend to collect a teacher's errors, so the learners
    # get more room, and keep less of the teachers' class shares.
    room = 2 * (classes - 1) / classes
    weight = room * skill * max(0, noise) ** 2
    # Specialists err on whole regions of others' classes, however good they are.
    outclassed = not committee.lacks_a_generalist and found.are_outclassed(chosen)
    if weight < _LEAST_SMOOTHING or outclassed:
        weight = 0
    weights = np.where(answered, weight, 1).astype(np.float32)[:, None]
    if not weights.any():
        return scores

    smoothed = own = scale_to(scores[answered], 1 - disagreement) * scores
    for done in range(_SMOOTHING_ROUNDS):
        if done:
            found = found.taught_again(structure, with_labels(softmax(smoothed, axis=1), labels))
        smoothed = own + weights * found.scores(bias_kept=1 / room)
    return smoothed


def _calibrated(
    scores: np.ndarray, sure: float, answered: np.ndarray, labels: np.ndarray, evidence: float
) -> np.ndarray:
    """Probabilities as `sure` as the teachers', unless labels show otherwise beyond chance."""
    probs = softmax(scale_to(scores[answered], min(sure, 0.999)) * scores, axis=1)
    if not len(rows := np.flatnonzero(answered & (labels >= 0))):
        return probs
    claimed = probs[rows].max(1).mean()
    gap = choices(probs[rows])[np.arange(len(rows)), labels[rows]].mean() - claimed
    margin = 2 * np.sqrt((claimed * (1 - claimed) + 1 / len(rows)) / len(rows))
    wanted = confidence(probs[answered]) + evidence * (gap - np.clip(gap, -margin, margin))
    wanted = np.clip(wanted, 1.2 / scores.shape[1], 0.999)
    return softmax(scale_to(scores[answered], wanted) * scores, axis=1)


def _blended(
    plain: np.ndarray,
    smoothed: np.ndarray,
    answered: np.ndarray,
    labels: np.ndarray,
    evidence: float,
) -> np.ndarray:
    """A row that is not outvoted keeps its `plain` probabilities, unless labels favour others."""
    gain = np.sum(_log_likelihoods(smoothed, labels) - _log_likelihoods(plain, labels))
    outvoted = (choices(plain) * choices(smoothed)).sum(1) < 1
    odds = np.where(outvoted, 1, -1) * np.log(_ODDS_OF_SMOOTHING)
    share = np.where(answered, expit(odds + evidence * gain), 1).astype(np.float32)[:, None]
    return share * smoothed + (1 - share) * plain


def _log_likelihoods(probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(labels >= 0)
    return np.log(probs[rows, labels[rows]] + _LEAST_LIKELIHOOD)


def _worth_training(
    structure: Structure, probs: np.ndarray, known: np.ndarray, graph_leads: bool
) -> np.ndarray:
    """The `known` rows, and others if the learners know more of them than a student would.

    They do where known rows are few for the data's dimensions, or where they see a sequence's
    shapes. Otherwise a student learns a linear rule as well as they, and only the graph can add.
    """
    if structure.sequential or known.sum() < _FEW_ROWS_A_DIMENSION * structure.points.shape[1]:
        return np.ones_like(known)
    return known | (graph_leads & (probs.max(1) >= SURE))
