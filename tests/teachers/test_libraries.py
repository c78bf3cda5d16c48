import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC

import kdjax
from kdjax import InputError, Teacher

pytestmark = pytest.mark.filterwarnings("error:Teacher")

X = np.random.default_rng(0).normal(size=(11, 2))
WEIGHTS = np.array([[1, 0, -1], [0.5, 2, 0]], np.float32)
PROBS = softmax(X @ WEIGHTS, axis=1)


@pytest.mark.parametrize("names", ["ab", "abc"])
def test_scikit_learn(ask, names):
    model = LogisticRegression().fit(X, np.resize(list(names), 11))
    for outputs in ("probabilities", "logits"):
        teacher = Teacher.from_sklearn(model, outputs=outputs)
        np.testing.assert_allclose(ask(teacher, X), model.predict_proba(X), atol=1e-6)
    assert teacher.classes == tuple(names)
    labels = ask(Teacher.from_sklearn(model, range(len(names)), outputs="labels"), X)
    np.testing.assert_array_equal(labels, np.eye(len(names))[model.predict_proba(X).argmax(1)])


def test_a_renamed_classifiers_labels_take_the_new_names(ask):
    model = DummyClassifier().fit(X, ["a"] + ["b"] * 10)
    assert ask(Teacher.from_sklearn(model, ["b", "a"], outputs="labels"), X)[0].tolist() == [1, 0]


def test_scikit_learn_models_that_cannot_answer():
    with pytest.raises(InputError, match="not a fitted classifier"):
        Teacher.from_sklearn(LogisticRegression())
    with pytest.raises(InputError, match=r"\['logits', 'labels'\]"):
        Teacher.from_sklearn(LinearSVC().fit(X, np.arange(11) % 2))


@pytest.mark.parametrize(("dtype", "slack"), [("float32", 1e-6), ("bfloat16", 0.02)])
def test_torch_evaluates_and_leaves_the_module_as_it_was(ask, dtype, slack):
    torch = pytest.importorskip("torch")
    linear, frozen, graded = torch.nn.Linear(2, 3, bias=False), torch.nn.Dropout(), []
    linear.weight.data = torch.tensor(WEIGHTS.T)
    linear.register_forward_hook(lambda _, x, out: graded.append(out.requires_grad))
    module = torch.nn.Sequential(linear, torch.nn.Dropout(), frozen.eval())
    teacher = Teacher.from_torch(module.to(getattr(torch, dtype)), range(3), outputs="logits")
    np.testing.assert_allclose(ask(teacher, pd.DataFrame(X)), PROBS, atol=slack)
    assert [part.training for part in module.modules()] == [True, True, True, False]
    assert graded == [False, False]


def test_torch_takes_tokens_and_named_tensors_and_cannot_change_the_rows(ask):
    torch = pytest.importorskip("torch")

    class Bag(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding.from_pretrained(torch.tensor(WEIGHTS))

        def forward(self, ids):
            return {"logits": self.table(ids).sum(1)}

    teacher = Teacher.from_torch(Bag(), outputs="logits", preprocess=lambda x: {"ids": x})
    np.testing.assert_allclose(ask(teacher, np.array([[0], [1]])), softmax(WEIGHTS, 1), atol=1e-6)

    x = X.astype("f4")
    Teacher.from_torch(torch.nn.ReLU(inplace=True))._predict(x)
    assert x.min() < 0


def write_onnx(path, batch, outputs):
    """A linear classifier, with the outputs that scikit-learn's converter writes."""
    pytest.importorskip("onnxruntime")
    onnx = pytest.importorskip("onnx")
    h, types = onnx.helper, onnx.TensorProto
    nodes = [
        h.make_node("MatMul", ["x", "w"], ["logits"]),
        h.make_node("Softmax", ["logits"], ["scores"]),
        h.make_node("ArgMax", ["logits"], ["label"], axis=1, keepdims=0),
        h.make_node(
            "ZipMap", ["scores"], ["map"], domain="ai.onnx.ml", classlabels_strings=[*"cab"]
        ),
    ]
    scores = h.make_tensor_type_proto(types.FLOAT, [batch, 3])
    row = h.make_map_type_proto(types.STRING, h.make_tensor_type_proto(types.FLOAT, []))
    kinds = {"label": h.make_tensor_type_proto(types.INT64, [batch]), "logits": scores}
    kinds |= {"scores": scores, "map": h.make_sequence_type_proto(row)}
    graph = h.make_graph(
        nodes,
        "linear",
        [h.make_tensor_value_info("x", types.FLOAT, [batch, 2])],
        [h.make_value_info(name, kinds[name]) for name in outputs],
        [onnx.numpy_helper.from_array(WEIGHTS, "w")],
    )
    opsets = [h.make_opsetid("", 17), h.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(h.make_model(graph, opset_imports=opsets, ir_version=8), path / "teacher.onnx")
    return path / "teacher.onnx"


@pytest.mark.parametrize("batch", ["rows", 1, 4])
def test_onnx(ask, tmp_path, batch):
    teacher = Teacher.from_onnx(write_onnx(tmp_path, batch, ["label", "scores"]), range(3))
    np.testing.assert_allclose(ask(teacher, X), PROBS, atol=1e-6)
    teacher = Teacher.from_onnx(write_onnx(tmp_path, batch, ["label", "map"]), list("abc"))
    np.testing.assert_allclose(ask(teacher, X), PROBS[:, [1, 2, 0]], atol=1e-6)


def test_onnx_outputs_are_chosen_and_mistakes_explained(ask, tmp_path):
    path = write_onnx(tmp_path, "rows", ["label", "logits", "scores"])
    teacher = Teacher.from_onnx(path, output_name="logits", outputs="logits")
    np.testing.assert_allclose(ask(teacher, X), PROBS, atol=1e-6)
    labels = ask(Teacher.from_onnx(path, range(3), outputs="labels"), X)
    np.testing.assert_array_equal(labels.argmax(1), PROBS.argmax(1))
    with pytest.raises(InputError, match="output_name="):
        Teacher.from_onnx(path)
    with pytest.raises(InputError, match=r"shape \['rows', 2\], and refused"):
        ask(teacher, np.ones((4, 5)))
    with pytest.raises(InputError, match="cannot load"):
        Teacher.from_onnx(tmp_path / "absent.onnx")


def test_a_student_teaches(ask, blobs, tmp_path):
    student = kdjax.fit(*blobs, method="supervised", steps=2, hidden=4)
    student.save(tmp_path)
    for source in (student, tmp_path):
        teacher = Teacher.from_student(source, list("dcba"))
        expected = student.predict_proba(blobs[0])[:, ::-1]
        np.testing.assert_allclose(ask(teacher, blobs[0]), expected, atol=1e-6)

    pytest.importorskip("onnxruntime")
    student.export(tmp_path / "student.onnx", "onnx")
    teacher = Teacher.from_onnx(tmp_path / "student.onnx")
    assert teacher.classes == student.classes
    np.testing.assert_allclose(ask(teacher, blobs[0]), expected[:, ::-1], atol=1e-5)
