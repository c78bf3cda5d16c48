"""A student as an ONNX model, from raw rows to probabilities."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from kdjax.errors import InputError
from kdjax.export import description
from kdjax.export import onnx_layers as layers
from kdjax.export.onnx_graph import Graph

# Old enough for runtimes from 2022 on.
_OPSET = 17
_IR_VERSION = 8


def write(path: Path, student: description.Description, variables: Any) -> None:
    if not student.model.has_onnx_body():
        raise InputError(
            "ResNets and your own modules do not export to ONNX. Export this student as stablehlo "
            "or safetensors."
        )
    graph = _graph(student, jax.tree.map(np.asarray, variables))
    value, encoder = helper.make_tensor_value_info, student.encoder
    dtype = TensorProto.FLOAT if encoder.origin is None else TensorProto.DOUBLE
    inputs = [value("x", dtype, ["rows", *(n or "steps" for n in encoder.input_shape)])]
    if encoder.ragged:
        inputs.append(value("lengths", TensorProto.INT32, ["rows"]))
    outputs = [value("probabilities", TensorProto.FLOAT, ["rows", len(student.classes)])]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "student", inputs, outputs, graph.constants),
        producer_name="kdjax",
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    helper.set_model_props(model, {description.KEY: description.dumps(student)})
    onnx.checker.check_model(model, full_check=True)
    path.write_bytes(model.SerializeToString())


def _graph(student: description.Description, variables: Any) -> Graph:
    graph, model, encoder = Graph(), student.model, student.encoder
    x, lengths = "x", "lengths" if encoder.ragged else ""
    if encoder.origin is not None:
        x = graph("Cast", graph("Sub", x, encoder.origin), to=TensorProto.FLOAT)
    if not model.has_feature_axis(encoder.input_shape):  # type: ignore[arg-type]
        x = graph("Unsqueeze", x, [-1])
    if encoder.fill:
        x = layers.interpolate(graph, x, lengths)
    mean, deviation, *limits = encoder.scaling
    scaled = graph("Div", graph("Sub", x, mean), deviation)
    for limit in limits:
        scaled = graph("Min", graph("Max", scaled, -limit), limit)
    features = model.onnx_body(graph, variables, scaled, lengths)
    probs = graph("Softmax", layers.dense(graph, features, variables["params"]["head"]))
    probs = layers.refuse_invalid(graph, probs, x, lengths)
    graph.nodes.append(helper.make_node("Identity", [probs], ["probabilities"]))
    return graph


def run(path: Path, student: description.Description, inputs: dict[str, np.ndarray]) -> np.ndarray:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(["probabilities"], inputs)[0]
