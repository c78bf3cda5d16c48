"""A student's parts in ONNX's own operators. `lengths` is "" where rows are equally long."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from kdjax.export.onnx_graph import Graph
from kdjax.models import CNN, LSTM, MLP, Model

_GATES = [0, 3, 1, 2]  # ours are input, forget, cell, output; ONNX's input, output, forget, cell


def dense(graph: Graph, x: str, params: Any) -> str:
    return graph("Gemm", x, params["kernel"], params["bias"])


def _mlp(graph: Graph, model: MLP, params: Any, x: str, lengths: str) -> str:
    x = graph("Flatten", x)
    for layer in range(model.layers):
        x = graph("Relu", dense(graph, x, params[f"dense{layer}"]))
    return x


def _cnn(graph: Graph, model: CNN, params: Any, x: str, lengths: str) -> str:
    x = graph("Transpose", x, perm=[0, 3, 1, 2])  # ONNX has the channels first
    for layer in range(len(model.channels)):
        conv = params[f"conv{layer}"]
        x = graph("Conv", x, conv["kernel"].transpose(3, 2, 0, 1), conv["bias"])
        x = graph("Relu", graph("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]))
    return graph("Flatten", graph("Transpose", x, perm=[0, 2, 3, 1]))


def _lstm(graph: Graph, model: LSTM, params: Any, x: str, lengths: str) -> str:
    directions = ("forward", "backward") if model.bidirectional else ("forward",)

    def weights(layer: int, name: str) -> np.ndarray:
        stacked = np.stack([params[f"{direction}{layer}"][name].T for direction in directions])
        gates = np.split(stacked, 4, axis=1)
        return np.concatenate([gates[gate] for gate in _GATES], axis=1)

    def recur(x: str, layer: int, output: int) -> str:
        bias = weights(layer, "bias")
        return graph(
            "LSTM",
            x,
            weights(layer, "input_kernel"),
            weights(layer, "recurrent_kernel"),
            np.hstack([bias, np.zeros_like(bias)]),  # ONNX has a bias for each kernel
            lengths,
            output=output,
            hidden_size=int(model.hidden),
            direction="bidirectional" if model.bidirectional else "forward",
        )

    x = graph("Transpose", x, perm=[1, 0, 2])
    for layer in range(model.layers - 1):
        states = recur(x, layer, output=0)  # [steps, directions, rows, hidden]
        x = graph("Reshape", graph("Transpose", states, perm=[0, 2, 1, 3]), [0, 0, -1])
    final = recur(x, model.layers - 1, output=1)  # [directions, rows, hidden]
    return graph("Flatten", graph("Transpose", final, perm=[1, 0, 2]))


# Each takes scaled rows to the features that the head reads.
BODIES: dict[type[Model], Callable[..., str]] = {MLP: _mlp, CNN: _cnn, LSTM: _lstm}


def _step_numbers(graph: Graph, x: str) -> tuple[str, str]:
    """The number of steps, `[1]`, and each one's index, `[1, steps, 1]`."""
    steps = graph("Shape", x, start=1, end=2)
    return steps, graph("Unsqueeze", graph("Range", 0, graph("Squeeze", steps), 1), [0, 2])


def _live(graph: Graph, x: str, lengths: str) -> str:
    ends = graph("Unsqueeze", graph("Cast", lengths, to=TensorProto.INT64), [1, 2])
    return graph("Less", _step_numbers(graph, x)[1], ends)


def refuse_invalid(graph: Graph, probs: str, x: str, lengths: str) -> str:
    """An export cannot raise, so a row that the student would refuse gives NaN.

    Left alone, a runtime's pooling or LSTM may turn a NaN into a plausible answer.
    """
    zeros = graph("Sub", x, x)  # NaN wherever x is not finite
    if lengths:
        zeros = graph("Where", _live(graph, x, lengths), zeros, np.float32(0))
    invalid = graph("IsNaN", graph("ReduceSum", graph("Flatten", zeros), [1]))
    if lengths:
        invalid = graph("Or", invalid, graph("Unsqueeze", graph("Less", lengths, np.int32(1)), [1]))
    return graph("Where", invalid, np.float32(np.nan), probs)


def interpolate(graph: Graph, x: str, lengths: str) -> str:
    """Replaces each NaN of `[rows, steps, features]` by the line between its known neighbours."""
    steps, step = _step_numbers(graph, x)
    known = graph("Not", graph("IsNaN", x))
    if lengths:
        known = graph("And", known, _live(graph, x, lengths))

    # ONNX has no running maximum, so the known steps are sorted to the front and found by rank.
    order = graph("TopK", graph("Where", known, step, steps), steps, output=1, axis=1, largest=0)
    ones = graph("Cast", known, to=TensorProto.INT64)
    seen, highest = graph("CumSum", ones, 1), graph("Sub", graph("ReduceSum", ones, [1]), 1)
    before, after = (
        graph("GatherElements", order, graph("Max", rank, 0), axis=1)
        for rank in (graph("Sub", seen, 1), graph("Min", seen, highest))
    )

    first, last = (graph("GatherElements", x, index, axis=1) for index in (before, after))
    offset, width = (
        graph("Cast", graph("Sub", index, before), to=TensorProto.FLOAT) for index in (step, after)
    )
    share = graph("Div", offset, graph("Max", width, np.float32(1)))
    line = graph("Add", first, graph("Mul", share, graph("Sub", last, first)))
    return graph("Where", known, x, line)
