"""SupUHC, a baseline of the Teacher Coordinator paper."""

from collections.abc import Sequence
from typing import Any, ClassVar

from jax import Array

from kdjax import losses
from kdjax.methods.uhc import UHC
from kdjax.models import Outputs
from kdjax.models.trained import Trained
from kdjax.training.stage import Problem, Targets
from kdjax.training.step import Batch


class SupUHC(UHC):
    """UHC's loss plus the label loss, on the labelled rows only."""

    name: ClassVar[str] = "sup_uhc"

    def lacks(self, *, teachers: int, labels: int) -> str | None:
        return None if teachers and labels else "a teacher, and labels"

    def prepare(self, problem: Problem, earlier: Sequence[Trained]) -> Targets:
        return Targets(where=problem.labelled)

    def loss(self, outputs: Outputs, extra: Any, batch: Batch) -> Array:
        labelled = losses.label_loss(outputs.logits, batch.labels, where=batch.mask)
        return super().loss(outputs, extra, batch) + labelled
