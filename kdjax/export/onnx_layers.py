"""A student's parts in ONNX's own operators. `lengths` is "" where rows are equally long."""

from typing import Any

import numpy as np
from onnx import TensorProto

from kdjax.export.onnx_graph import Graph


def dense(graph: Graph, x: str, params: Any) -> str:
    return graph("Gemm", x, params["kernel"], params["bias"])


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
