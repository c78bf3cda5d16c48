"""A multilayer perceptron."""

from typing import ClassVar

import flax.linen as nn
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from kdjax.errors import InputError
from kdjax.models.base import Graph, Model, Outputs, Variables


class MLP(Model):
    """`layers` ReLU layers of `hidden` units on the flattened row. With no layers it is linear.

    In training, each layer drops the share `dropout` of its units.
    """

    hidden: int = 128
    layers: int = 1
    outputs: int | None = None
    dropout: float = 0.0

    default_learning_rate: ClassVar[float] = 3e-3
    takes_integers: ClassVar[bool] = False

    @nn.nowrap
    def loops_on_cpu(self, row_shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> bool:
        return True

    @nn.compact
    def __call__(self, x: Array, lengths: Array | None = None, *, train: bool = False) -> Outputs:
        if not isinstance(self.dropout, Array):  # A sweep traces it.
            self._check_dropout()
        x = x.reshape(x.shape[0], -1)
        for layer in range(self.layers):
            x = nn.relu(nn.Dense(self.hidden, name=f"dense{layer}")(x))
            x = nn.Dropout(self.dropout, deterministic=not train)(x)
        return self.head(x)

    @nn.nowrap
    def _check_dropout(self) -> None:
        if not 0 <= self.dropout < 1:
            raise InputError(f"dropout must be at least 0 and under 1, not {self.dropout!r}.")
        if self.dropout and not self.layers:
            raise InputError("dropout acts on hidden layers, and this MLP has none.")

    @nn.nowrap
    def onnx_body(self, graph: Graph, variables: Variables, x: str, lengths: str) -> str:
        x = graph("Flatten", x)
        for layer in range(self.layers):
            dense = variables["params"][f"dense{layer}"]
            x = graph("Relu", graph("Gemm", x, dense["kernel"], dense["bias"]))
        return x
