"""A scikit-learn classifier as a function from rows to probabilities."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import softmax

from kdjax.errors import InputError
from kdjax.teachers.outputs import two_columns

_METHODS = {"probabilities": "predict_proba", "logits": "decision_function", "labels": "predict"}


def predictor(model: Any, outputs: str) -> Callable[[Any], np.ndarray]:
    """Gives a column for each of `model.classes_`, from the method that `outputs` stands for."""
    kind = type(model).__name__
    if not hasattr(model, "classes_") or any(map(np.ndim, model.classes_)):
        raise InputError(f"{kind} is not a fitted classifier with one label a row.")
    offered = [name for name, method in _METHODS.items() if hasattr(model, method)]
    if outputs not in offered:
        raise InputError(f"{kind} cannot give {outputs}. Set outputs= to one of {offered}.")
    method = getattr(model, _METHODS[outputs])

    def from_logits(rows: Any) -> np.ndarray:
        scores = method(rows)
        if scores.ndim == 1:  # of two classes, scikit-learn scores the second alone
            return two_columns(scores, positive=1, logits=True)
        return softmax(scores, axis=1)

    def from_labels(rows: Any) -> np.ndarray:
        return np.reshape(method(rows), (-1, 1)) == np.asarray(model.classes_)

    return {"logits": from_logits, "labels": from_labels}.get(outputs, method)
