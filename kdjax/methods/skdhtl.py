"""skdHTL: dkdHTL with fixed weights (Yu et al., 2020)."""

from collections.abc import Sequence
from typing import ClassVar

from kdjax.methods.base import Method
from kdjax.methods.dkdhtl import DKDHTL
from kdjax.training.stage import Stage


class SKDHTL(Method):
    """On the labelled rows, `lam` of the label loss and `1 - lam` of the distillation loss."""

    lam: float = 0.5
    temperature: float = 2.0
    scale_by_t2: bool = False

    name: ClassVar[str] = "skdhtl"

    def _dynamic(self) -> DKDHTL:
        return DKDHTL(self.lam, 0.0, self.temperature, self.scale_by_t2)

    def stages(self) -> Sequence[Stage]:
        return [self._dynamic()]

    def lacks(self, *, teachers: int, labels: int) -> str | None:
        return self._dynamic().lacks(teachers=teachers, labels=labels)

    def rules_out(self) -> str | None:
        return self._dynamic().rules_out()
