"""The user's own Flax module as a student."""

import dataclasses
import inspect
from typing import Any, Self

import flax.linen as nn
from jax import Array

from kdjax.errors import InputError
from kdjax.models.base import Model, Outputs


class Custom(Model):
    """Wraps a Linen module that returns logits, or `(logits, features)`.

    The module is passed whichever of `lengths`, `train`, `training` and `deterministic` its
    `__call__` names. The variables are the module's own, so they drop into its `apply`.
    """

    module: nn.Module
    outputs: int | None = None

    @property
    def reads_lengths(self) -> bool:  # type: ignore[override]
        return "lengths" in inspect.signature(self.module.__call__).parameters

    @nn.nowrap
    def sized(self, outputs: int) -> Self:
        resizable = "outputs" in {field.name for field in dataclasses.fields(self.module)}
        module = self.module.clone(outputs=outputs) if resizable else self.module
        return self.clone(module=module, outputs=outputs)

    def setup(self) -> None:
        nn.share_scope(self, self.module)

    def __call__(self, x: Array, lengths: Array | None = None, *, train: bool = False) -> Outputs:
        offered: dict[str, Any] = {"train": train, "training": train, "deterministic": not train}
        if lengths is not None:
            offered["lengths"] = lengths
        named = inspect.signature(self.module.__call__).parameters
        result = self.module(x, **{name: offered[name] for name in offered if name in named})
        outputs = Outputs(*result) if isinstance(result, tuple) else Outputs(result, result)
        if self.outputs is not None and outputs.logits.shape[1:] != (self.outputs,):
            raise InputError(
                f"{type(self.module).__name__} returns logits of shape {outputs.logits.shape[1:]} "
                f"a row, but {self.outputs} are needed. Give it a field `outputs` for its last "
                "layer's size, and kdjax will set it."
            )
        return outputs
