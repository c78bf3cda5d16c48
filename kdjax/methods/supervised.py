"""Training on the labels alone."""

from collections.abc import Sequence
from typing import Any, ClassVar

from jax import Array

from kdjax import losses
from kdjax.methods.base import Method
from kdjax.models import Outputs
from kdjax.models.trained import Trained
from kdjax.training.stage import Problem, Targets
from kdjax.training.step import Batch


class Supervised(Method):
    """Cross-entropy on the labelled rows: the papers' TD and SupLSTM."""

    name: ClassVar[str] = "supervised"
    asks_teachers: ClassVar[bool] = False

    def lacks(self, *, teachers: int, labels: int) -> str | None:
        return None if labels else "labels"

    def prepare(self, problem: Problem, earlier: Sequence[Trained]) -> Targets:
        return Targets(where=problem.labelled)

    def loss(self, outputs: Outputs, extra: Any, batch: Batch) -> Array:
        return losses.label_loss(outputs.logits, batch.labels, where=batch.mask)
