"""`fit` as a scikit-learn estimator."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from kdjax import api
from kdjax.errors import InputError
from kdjax.methods import Method
from kdjax.models.catalogue import ModelLike
from kdjax.problem.dataset import Labels
from kdjax.problem.rows import RawRows
from kdjax.teachers.queries import Teachers


class StudentClassifier(ClassifierMixin, BaseEstimator):
    """A student for pipelines, `cross_val_score` and searches. The arguments are `kdjax.fit`'s.

    The teachers get the rows that reach this step, so in a pipeline they see transformed ones.
    Clones share the teachers, which are neither copied nor trained again.

    Args:
        options: Any other arguments of `kdjax.fit`, such as `{"hidden": 32, "lam": 0.1}`.

    Attributes:
        student_: The fitted `Student`, which saves and exports.
        classes_: The teachers' classes and the labels', sorted.
    """

    def __init__(
        self,
        teachers: Teachers = (),
        *,
        model: ModelLike | None = "auto",
        method: str | Method = "auto",
        queries: int | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        warmup: float | None = None,
        seed: int = 0,
        options: Mapping[str, Any] | None = None,
    ):
        self.teachers, self.model, self.method, self.queries = teachers, model, method, queries
        self.epochs, self.steps, self.batch_size = epochs, steps, batch_size
        self.learning_rate, self.weight_decay, self.warmup = learning_rate, weight_decay, warmup
        self.seed, self.options = seed, options

    def fit(
        self, X: RawRows, y: Labels | None = None, sample_weight: npt.ArrayLike | None = None
    ) -> Self:
        """Rows whose label is None or NaN are unlabelled. With teachers, `y` may be left out."""
        arguments, options = self.get_params(deep=False), dict(self.options or {})
        if twice := options.keys() & {*arguments, "sample_weight"}:
            raise InputError(f"{min(twice)}= has an argument of its own. Take it out of options=.")
        del arguments["options"]
        if y is None and not self.teachers:
            raise InputError(
                "With no teachers, it requires y to be passed, but the target y is None."
            )
        x = self._checked(X, reset=True)
        if y is not None:
            y = y if isinstance(y, pd.Series) else column_or_1d(y, warn=True)
            check_classification_targets(pd.Series(y).dropna().tolist())
        self.student_ = api.fit(x, y, sample_weight=sample_weight, **arguments, **options)
        self.classes_ = np.array(self.student_.classes)
        return self

    def predict_proba(self, X: RawRows) -> np.ndarray:
        """`[rows, classes]`, in the order of `classes_`."""
        check_is_fitted(self)
        probs = self.student_.predict_proba(self._checked(X, reset=False)).astype(np.float64)
        return probs / probs.sum(1, keepdims=True)

    def predict(self, X: RawRows) -> np.ndarray:
        picks = self.predict_proba(X).argmax(1)
        return self.classes_[picks]

    def _checked(self, x: RawRows, *, reset: bool) -> RawRows:
        """Arrays pass scikit-learn's checks. Tables and lists of series are left to kdjax's."""
        if isinstance(x, pd.DataFrame):
            return validate_data(self, x, reset=reset, skip_check_array=True)
        if isinstance(x, list) and all(np.ndim(row) for row in x) and len(set(map(len, x))) > 1:
            return x
        finite = "allow-nan" if (self.options or {}).get("fill") else True
        least = 2 if reset else 1
        checks = {"allow_nd": True, "ensure_all_finite": finite, "ensure_min_samples": least}
        return validate_data(self, x, reset=reset, **checks)

    def __sklearn_clone__(self) -> Self:
        return type(self)(**self.get_params(deep=False))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array, tags.target_tags.required = True, not self.teachers
        return tags
