import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import BaggingClassifier, StackingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC

import kdjax
from kdjax import InputError, Teacher
from kdjax.teachers.onnx_file import model_files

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
    assert ask(Teacher.from_sklearn(model, ["y", "x"], outputs="labels"), X)[0].tolist() == [1, 0]


@pytest.mark.parametrize("outputs", ["probabilities", "logits", "labels"])
@pytest.mark.parametrize(
    ("own", "given"),
    [("abc", "bca"), ("abc", "CAB"), ([0, 1, 2], [2, 0, 1]), ([0, 1, 2], [1, 2, 3])],
)
def test_a_models_own_names_are_matched_in_any_order(ask, outputs, own, given):
    model = LogisticRegression().fit(X, np.resize(list(own), 11))
    found = ask(Teacher.from_sklearn(model, list(given), outputs=outputs), X)
    np.testing.assert_array_equal(found.argmax(1), model.predict_proba(X).argmax(1))


def test_a_renaming_may_merge_classes_but_not_move_a_name(ask):
    model = LogisticRegression().fit(X, np.resize(list("abc"), 11))
    frame = pd.DataFrame(model.predict_proba(X), columns=list("abc"))
    for make, source in [(Teacher.from_sklearn, model), (Teacher.from_probs, frame)]:
        np.testing.assert_allclose(ask(make(source, list("bbc")), X)[:, 1], frame["c"], 1e-6)
        np.testing.assert_allclose(ask(make(source, list("CAB")), X), frame, 1e-6)
        with pytest.raises(InputError, match="give the name 'b' to another class"):
            ask(make(source, ["b", "c", "other"]), X)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda svc: svc,
        lambda svc: make_pipeline(StandardScaler(), svc),
        lambda svc: GridSearchCV(make_pipeline(svc), {"svc__C": [1]}, cv=2),
        lambda svc: make_pipeline(BaggingClassifier(svc, 2, bootstrap=False)),
        lambda svc: StackingClassifier([("dummy", DummyClassifier())], svc, cv=2),
        lambda svc: FrozenEstimator(svc.fit(X, np.arange(11) % 3)),
    ],
)
def test_scores_of_pairs_are_not_logits(wrap):
    model = wrap(SVC(decision_function_shape="ovo")).fit(X, np.arange(11) % 3)
    with pytest.raises(InputError, match="pairs of classes"):
        Teacher.from_sklearn(model, outputs="logits")
    Teacher.from_sklearn(model, outputs="labels")


@pytest.mark.parametrize("outputs", ["probabilities", "logits"])
def test_a_multi_label_classifier_is_past_the_limit(outputs):
    model = OneVsRestClassifier(LogisticRegression())
    for wrapped in (model, make_pipeline(model)):
        with pytest.raises(InputError, match="one class for each row"):
            Teacher.from_sklearn(wrapped.fit(X, X[:, :2] > X.mean()), outputs=outputs)


def test_one_pair_is_a_logit(ask):
    svc = SVC(decision_function_shape="ovo")
    for model, count in [(svc, 2), (OneVsRestClassifier(svc), 3)]:
        teacher = Teacher.from_sklearn(model.fit(X, np.arange(11) % count), outputs="logits")
        np.testing.assert_array_equal(ask(teacher, X).argmax(1), model.predict(X))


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
    Teacher.from_torch(torch.nn.ReLU(inplace=True)).predict(x)
    assert x.min() < 0


def compiled(torch, form, module, example):
    free = ({0: torch.export.Dim("rows")},)
    return {
        "eager": lambda: module,
        "script": lambda: torch.jit.script(module),
        "trace": lambda: torch.jit.trace(module, example),
        "freeze": lambda: torch.jit.freeze(torch.jit.script(module)),
        "export": lambda: torch.export.export(module, (example,), dynamic_shapes=free).module(),
        "fixed batch": lambda: torch.export.export(module, (example,)),
    }[form]()


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    "form",
    [
        *["eager", "script", "trace", "freeze"],
        *(pytest.param(form, marks=pytest.mark.slow) for form in ["export", "fixed batch"]),
    ],
)
def test_torch_in_every_form_takes_numbers_and_ids_of_any_width(ask, form):
    torch = pytest.importorskip("torch")
    linear = torch.nn.Linear(2, 3, bias=False, dtype=torch.float64).eval()
    linear.weight.data = torch.tensor(WEIGHTS.T).double()
    module = compiled(torch, form, linear, torch.ones(4, 2).double())
    teacher = Teacher.from_torch(module, outputs="logits")
    for x in (X, np.arange(22).reshape(11, 2) % 3):
        np.testing.assert_allclose(ask(teacher, x), softmax(x @ WEIGHTS, 1), atol=1e-6)

    table = torch.nn.Embedding.from_pretrained(torch.tensor(WEIGHTS))
    lookup, ids = torch.nn.Sequential(table, torch.nn.Flatten()).eval(), np.arange(5)[:, None] % 2
    module = compiled(torch, form, lookup, torch.ones(4, 1).long())
    for dtype in ("uint8", "int16", "uint16", "int32", "uint32", "int64"):
        found = ask(Teacher.from_torch(module, outputs="logits"), ids.astype(dtype))
        np.testing.assert_allclose(found, softmax(WEIGHTS, 1)[ids[:, 0]], atol=1e-6)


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


def test_a_zipmap_names_the_classes(ask, tmp_path):
    path = write_onnx(tmp_path, "rows", ["label", "map"])
    assert Teacher.from_onnx(path).classes == tuple("cab")
    for classes in (None, list("BCA"), list("zxy")):
        found = ask(Teacher.from_onnx(path, classes), X)
        np.testing.assert_allclose(found, PROBS[:, [1, 2, 0]], atol=1e-6)


@pytest.mark.parametrize(("labels", "classes"), [([*"cab"], (*"cab",)), ([0, 1, 2], None)])
def test_a_converted_classifier_names_its_columns(ask, tmp_path, labels, classes):
    onnx = pytest.importorskip("onnx")
    model = onnx.load(path := write_onnx(tmp_path, "rows", ["scores"]))
    classifier = onnx.helper.make_node(
        "LinearClassifier",
        ["x"],
        ["label", "scores"],
        domain="ai.onnx.ml",
        coefficients=WEIGHTS.T.ravel(),
        intercepts=[0.0] * 3,
        post_transform="SOFTMAX",
        **{"classlabels_strings" if classes else "classlabels_ints": labels},
    )
    model.graph.ClearField("node")
    model.graph.node.append(classifier)
    onnx.save(model, path)
    assert Teacher.from_onnx(path).classes == classes
    found = ask(Teacher.from_onnx(path, sorted(labels, reverse=True)), X)
    np.testing.assert_allclose(found, PROBS[:, np.argsort(labels)], atol=1e-6)


def test_every_file_that_an_onnx_model_names_is_listed(tmp_path):
    onnx = pytest.importorskip("onnx")
    model = onnx.load(path := write_onnx(tmp_path, "rows", ["scores"]))
    assert model_files(path) == [path]
    inner = onnx.numpy_helper.from_array(WEIGHTS, "inner")
    onnx.external_data_helper.set_external_data(inner, "branch.bin")
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "model.onnx_data")
    constant = onnx.helper.make_node("Constant", [], ["c"], value=inner)
    branch = onnx.helper.make_graph([constant], "branch", [], [])
    model.graph.node.append(onnx.helper.make_node("If", ["flag"], ["y"], then_branch=branch))
    path.write_bytes(model.SerializeToString())
    assert model_files(path) == [path, tmp_path / "branch.bin", tmp_path / "model.onnx_data"]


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


@pytest.mark.slow
def test_a_student_teaches(ask, blobs, tmp_path):
    student = kdjax.fit(*blobs, method="supervised", steps=2, hidden=8, devices=1)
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
    for teacher in (
        Teacher.from_student(student, [1, 2, 3, 0]),
        Teacher.from_onnx(tmp_path / "student.onnx", [1, 2, 3, 0]),
    ):
        np.testing.assert_allclose(ask(teacher, blobs[0]), expected[:, ::-1], atol=1e-5)
