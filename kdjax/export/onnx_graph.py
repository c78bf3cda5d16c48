"""An ONNX graph under construction."""

from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper


class Graph:
    """`graph("Add", x, array)` appends a node and gives the name of its output.

    An input is the name of a value, "" for one left out, or else a constant.
    """

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def __call__(self, operator: str, *inputs: Any, output: int = 0, **attributes: Any) -> str:
        outputs = [f"{operator}{len(self.nodes)}_{index}" for index in range(output + 1)]
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs[output]

    def _constant(self, value: Any) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name
