"""Telling probabilities from everything else that a teacher might return."""

from typing import Any

import numpy as np

from kdjax.errors import InputError

_HALF_PRECISION_SLACK = 0.02
_MOST_SLACK = 0.25


def normalised(probs: np.ndarray, rows: np.ndarray, teacher: str, *, skip: bool) -> np.ndarray:
    """`probs`, checked and summing to 1. With `skip`, a row that is all NaN becomes zeros."""

    def refuse(bad: Any, fault: str, remedy: str) -> None:
        if bad.any():
            first = bad.argmax()
            shown = ", ".join(f"{value:.4g}" for value in probs[first, :8])
            raise InputError(
                f"Teacher {teacher!r} gave {fault.format(total=total[first])} for row "
                f"{rows[first]}: [{shown}{', ...' * (probs.shape[1] > 8)}]. {remedy}",
                teacher=teacher,
                row=int(rows[first]),
            )

    unanswered = np.isnan(probs).all(1) & skip
    probs = np.where(unanswered[:, None], 0, probs)
    with np.errstate(invalid="ignore"):
        total = probs.sum(1)
    logits = "If these are logits, apply a softmax first, or pass outputs='logits'."
    refuse(np.isnan(probs).any(1), "NaN", "Only a row of all NaN, with missing='skip', may pass.")
    refuse((probs < 0).any(1), "a negative probability", logits)
    refuse(np.isinf(total), "an infinite value", logits)
    off = ~unanswered & (abs(total - 1) > _HALF_PRECISION_SLACK)
    off[off] = abs(total[off] - 1) > _rounding_slack(probs[off])
    refuse(off, "probabilities that sum to {total:.4g}, not 1,", logits)
    return (probs / np.where(unanswered, 1, total)[:, None]).astype(np.float32)


def _rounding_slack(probs: np.ndarray) -> np.ndarray:
    """How far from 1 each row may sum, given the decimal places that it was rounded to."""
    slack = np.zeros(len(probs))
    for places in (4, 3, 2):
        rounded = (abs(probs - probs.round(places)) < 1e-7).all(1)
        slack[rounded] = probs.shape[1] * 0.5 * 10.0**-places + 1e-6
    return np.minimum(slack, _MOST_SLACK)
