"""The default method."""

from collections.abc import Sequence
from typing import ClassVar

from kdjax.methods.base import warn_of_disjoint_teachers
from kdjax.methods.voting import Pooled
from kdjax.models.trained import Trained
from kdjax.training.stage import Problem, Targets


class Auto(Pooled):
    """Infers every row's class from the teachers, the labels and its neighbours, and learns that.

    It takes any teachers and any share of labels, and has no settings. It is our best method,
    and its results may improve from one release to the next.
    """

    name: ClassVar[str] = "auto"

    def prepare(self, problem: Problem, earlier: Sequence[Trained]) -> Targets:
        from kdjax.methods.auto import targets  # scikit-learn is slow to import

        if not problem.labelled.any():
            warn_of_disjoint_teachers(problem)
        probs, where, weights, report = targets.build(problem)
        return self.targets(problem, probs, where, weights)._replace(report=report)
