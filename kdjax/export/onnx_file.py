"""A student as an ONNX model, from raw rows to probabilities."""

from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from kdjax.errors import InputError, warn
from kdjax.export import description
from kdjax.export.onnx_encoder import Encoded, encode
from kdjax.export.onnx_graph import Graph
from kdjax.models import ensemble
from kdjax.models.base import Variables
from kdjax.problem.cells import NULLS
from kdjax.problem.columns import Category, Column
from kdjax.problem.rows import RawRows

# Old enough for runtimes from 2022 on.
_OPSET = 17
_ML_OPSET = 3
_IR_VERSION = 8
_OUTPUT = "probabilities"


def write(path: Path, student: description.Description, variables: Variables) -> None:
    if not student.members[0].model.has_onnx_body():
        raise InputError(
            "ResNets and your own modules do not export to ONNX. Export this student as stablehlo "
            "or safetensors."
        )
    for column in student.encoder.columns:
        _warn_of_nulls(column)
    graph, inputs = _graph(student, jax.tree.map(np.asarray, variables))
    shape: list[str | int] = ["rows", len(student.classes)]
    outputs = [helper.make_tensor_value_info(_OUTPUT, TensorProto.FLOAT, shape)]
    opsets = {"": _OPSET} | {node.domain: _ML_OPSET for node in graph.nodes if node.domain}
    model = helper.make_model(
        helper.make_graph(graph.nodes, "student", inputs, outputs, graph.constants),
        producer_name="kdjax",
        opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
        ir_version=_IR_VERSION,
    )
    helper.set_model_props(model, {description.KEY: description.dumps(student)})
    onnx.checker.check_model(model, full_check=True)
    path.write_bytes(model.SerializeToString())


def _warn_of_nulls(column: Column) -> None:
    if isinstance(column, Category):
        missing, *codes = column.codes_of(["", *NULLS])
        if alike := [null for null, code in zip(NULLS, codes, strict=True) if code != missing]:
            warn(
                f"The column {column.name!r} has a category like {alike[0]!r}, which ONNX cannot "
                "tell from a missing value. Give the file '' for a missing value, and that "
                "category as the training rows spelled it."
            )


def _graph(
    student: description.Description, variables: Variables
) -> tuple[Graph, list[onnx.ValueInfoProto]]:
    graph, members = Graph(), student.members
    weights = ensemble.split(variables, len(members)) if student.scalings else [variables]
    added = [_add(graph, *member) for member in zip(members, weights, strict=True)]
    encoded, probs = added[0]
    if len(added) > 1:
        probs = graph("Mean", *(probs for _, probs in added))
    # An export cannot raise, so a row that the student would refuse gives NaN. Left alone, a
    # runtime's pooling or LSTM may turn a NaN into a plausible answer.
    probs = graph("Where", encoded.invalid, np.float32(np.nan), probs)
    graph.nodes.append(helper.make_node("Identity", [probs], [_OUTPUT]))

    taken = {name for node in graph.nodes for name in node.output}
    taken |= {"", *(constant.name for constant in graph.constants)}
    if clashes := taken & {value.name for value in encoded.inputs}:
        raise InputError(
            f"An ONNX input cannot be named {min(clashes)!r}. Rename that column and train again, "
            "or export the student as safetensors."
        )
    return graph, encoded.inputs


def _add(
    graph: Graph, student: description.Description, variables: Variables
) -> tuple[Encoded, str]:
    """Adds the nodes from the file's inputs to one model's probabilities."""
    feature_axis = student.model.has_feature_axis(student.encoder.model_shape())
    encoded = encode(graph, student.encoder, feature_axis=feature_axis)
    features = student.model.onnx_body(graph, variables, encoded.x, encoded.lengths)
    head = variables["params"]["head"]
    return encoded, graph("Softmax", graph("Gemm", features, head["kernel"], head["bias"]))


def run(
    path: Path, student: description.Description, x: RawRows, inputs: dict[str, np.ndarray]
) -> np.ndarray:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run([_OUTPUT], inputs)[0]
