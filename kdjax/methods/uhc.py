"""Unifying heterogeneous classifiers (Vongkulbhisal et al., 2019)."""

from collections.abc import Sequence
from typing import Any, ClassVar

from jax import Array

from kdjax import losses
from kdjax.methods.base import Method, unless_positive
from kdjax.methods.coverage import warn_of_disjoint_teachers, warn_of_untaught_classes
from kdjax.models import Outputs
from kdjax.models.trained import Trained
from kdjax.training.stage import Problem, Targets
from kdjax.training.step import Batch


class UHC(Method):
    """Distils each teacher within its own classes, on every row, and uses no labels."""

    temperature: float = 1.0

    name: ClassVar[str] = "uhc"

    def lacks(self, *, teachers: int, labels: int) -> str | None:
        return None if teachers else "a teacher"

    def rules_out(self) -> str | None:
        return unless_positive(temperature=self.temperature)

    def prepare(self, problem: Problem, earlier: Sequence[Trained]) -> Targets:
        warn_of_untaught_classes(problem, self.name)
        warn_of_disjoint_teachers(problem)
        return Targets(where=problem.teachers.answered.any(1))

    def loss(self, outputs: Outputs, extra: Any, batch: Batch) -> Array:
        return losses.uhc_loss(
            outputs.logits,
            batch.teachers.dense(),
            batch.teachers.class_mask,
            temperature=self.temperature,
            where=batch.mask,
        )
