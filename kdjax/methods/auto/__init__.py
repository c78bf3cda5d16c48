"""The default method."""

from collections.abc import Sequence
from typing import Any, ClassVar

from jax import Array

from kdjax import losses
from kdjax.methods.base import Method
from kdjax.methods.coverage import warn_of_disjoint_teachers
from kdjax.models import Outputs
from kdjax.models.trained import Trained
from kdjax.training.stage import Problem, Targets
from kdjax.training.step import Batch


class Auto(Method):
    """Infers every row's class from the teachers, the labels and its neighbours, and learns that.

    It takes any teachers and any share of labels, and has no settings. It is our best method,
    and its results may improve from one release to the next.
    """

    name: ClassVar[str] = "auto"

    def prepare(self, problem: Problem, earlier: Sequence[Trained]) -> Targets:
        from kdjax.methods.auto import targets  # scikit-learn is slow to import

        if not problem.labelled.any():
            warn_of_disjoint_teachers(problem)
        return targets.build(problem)

    def loss(self, outputs: Outputs, extra: Any, batch: Batch) -> Array:
        return losses.label_loss(outputs.logits, batch.targets, where=batch.mask)
