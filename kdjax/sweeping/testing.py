"""The test rows of a sweep, which score its runs at the end and choose nothing."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from kdjax.errors import InputError
from kdjax.problem.dataset import Labels, read_held_out
from kdjax.problem.rows import RawRows, Rows
from kdjax.problem.splits import Validation
from kdjax.sweeping.plan import Plan
from kdjax.training.metrics import check_defined
from kdjax.training.runs import Outcome
from kdjax.training.scoring import score_trained

_NAME = "The test data"


class TestRows(NamedTuple):
    """The labelled ones, as the user gave them, and their class names."""

    x: RawRows
    y: np.ndarray

    @classmethod
    def checked(cls, test: tuple[RawRows, Labels] | None, plan: Plan) -> Self | None:
        """Refuses now whatever would fail once the sweep has trained."""
        if test is None:
            return None
        if not isinstance(test, tuple | list) or len(test) != 2:
            raise InputError("test must be a pair, (x, y).")
        encoder = plan.dataset.encoder
        x, (rows, y) = read_held_out(test, encoder, _NAME)
        try:
            any_length = all(setting.model.reads_lengths for setting in plan.settings)
            encoder.check_shape(rows, any_length=any_length)
        except InputError as error:
            raise InputError(f"{_NAME} does not fit. {error}") from None
        if plan.classes:
            check_defined(plan.options.metric, cls(x, y).labelled(plan), len(plan.classes))
        return cls(x, y)

    def labelled(self, plan: Plan) -> Validation:
        return Validation(np.arange(len(self.y)), plan.dataset.classes.encode(self.y, "The test y"))

    def rows(self, plan: Plan) -> Rows:
        with warnings.catch_warnings(action="ignore"):  # `checked` has given them.
            return plan.dataset.encoder.read(self.x, _NAME)

    def scores(self, plan: Plan, outcomes: Sequence[Outcome]) -> dict[str, np.ndarray]:
        """The columns `test_*`. None is agreement, as no teacher is asked about test rows."""
        rows, held = self.rows(plan), self.labelled(plan)
        metrics = [metric for metric in plan.options.metric.reported if not metric.asks_teachers]
        sound = [run for run, outcome in enumerate(outcomes) if not outcome.diverged]
        students = [outcomes[run].trained for run in sound]
        scores = np.full((len(outcomes), len(metrics)), np.nan)
        scores[sound] = score_trained(students, rows, held, metrics, plan.options.devices)
        return {f"test_{metric.name}": scores[:, column] for column, metric in enumerate(metrics)}
