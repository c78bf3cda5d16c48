"""A multilayer perceptron."""

from typing import ClassVar

import flax.linen as nn
from jax import Array

from kdjax.models.base import Graph, Model, Outputs, Variables


class MLP(Model):
    """`layers` ReLU layers of `hidden` units on the flattened row. With no layers it is linear."""

    hidden: int = 128
    layers: int = 1
    outputs: int | None = None

    default_learning_rate: ClassVar[float] = 3e-3

    @nn.nowrap
    def loops_on_cpu(self, row_shape: tuple[int, ...]) -> bool:
        return True

    @nn.compact
    def __call__(self, x: Array, lengths: Array | None = None, *, train: bool = False) -> Outputs:
        x = x.reshape(x.shape[0], -1)
        for layer in range(self.layers):
            x = nn.relu(nn.Dense(self.hidden, name=f"dense{layer}")(x))
        return self.head(x)

    @nn.nowrap
    def onnx_body(self, graph: Graph, variables: Variables, x: str, lengths: str) -> str:
        x = graph("Flatten", x)
        for layer in range(self.layers):
            dense = variables["params"][f"dense{layer}"]
            x = graph("Relu", graph("Gemm", x, dense["kernel"], dense["bias"]))
        return x
