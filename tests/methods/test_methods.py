import jax
import numpy as np
import optax
import pytest
from scipy.special import softmax

import kdjax
from kdjax import losses
from kdjax.methods import DKDHTL, SKDHTL, TC, Answers, Method, Stage, Targets
from kdjax.models import MLP, Outputs

QUICK = {"model": MLP(8), "steps": 150, "learning_rate": 0.03}
# The least that there is to compile.
LINEAR = {"model": MLP(layers=0), "steps": 150, "learning_rate": 0.3, "optimizer": optax.sgd}


def few(y, count=8):
    return np.where(np.arange(len(y)) < count, y, None)


@pytest.mark.parametrize("method", ["tc", "uhc", "sup_uhc", "self_train", "vote"])
def test_two_teachers_and_a_few_labels_give_all_classes(blobs, blob_teacher, method):
    x, y = blobs
    teachers = [blob_teacher([0, 1, 2]), blob_teacher([3, 2, 1])]
    student = kdjax.fit(x, few(y), teachers=teachers, method=method, **LINEAR)
    # On half of the rows one teacher guesses, and a vote is then a tie.
    assert np.mean(student.predict(x) == y) > (0.75 if method == "vote" else 0.9)


@pytest.mark.parametrize("method", ["hinton", "decoupled_kd", "dist", "standardised_kd", "top_k"])
def test_one_teacher_is_distilled_without_labels(blobs, blob_teacher, method):
    x, y = blobs
    student = kdjax.fit(x, teachers=blob_teacher(range(4)), method=method, **LINEAR)
    assert np.mean(student.predict(x) == y) > 0.9


@pytest.mark.slow
def test_dkdhtl_learns_a_class_that_its_teacher_lacks_and_scaled_skdhtl_does_not(
    blobs, blob_teacher
):
    x, y = blobs
    grid = {"method": [DKDHTL(), SKDHTL(lam=0.2, scale_by_t2=True)]}
    splits = {"all": kdjax.Split(np.arange(100), validation=np.arange(100, 120))}
    teacher = blob_teacher([0, 1, 2])
    result = kdjax.sweep(
        x, y, teachers=teacher, grid=grid, splits=splits, metric="log_loss", **LINEAR
    )
    dynamic, static = (np.mean(result.student(row).predict(x[y == 3]) == 3) for row in (0, 1))
    assert dynamic > 0.9 and static < 0.5


@pytest.mark.parametrize("hard", [False, True])
def test_tc_trains_on_equation_15(hard):
    answers = Answers(np.array([[0.8, 0.2, 0.3, 0.7], [0.8, 0.2, 0, 0]]), ((0, 1), (1, 2)), 3)
    batch = kdjax.Batch(None, np.ones(2, bool), None, answers, np.array([[-50.0, 50.0]] * 2))
    logits = np.array([[1.0, 2.0, 0.0]] * 2)
    low, high = softmax([0, 1])
    target = np.array([[0.8 * low, 0.2 * low + 0.3 * high, 0.7 * high], [0.8, 0.2, 0]])
    target = np.eye(3)[target.argmax(1)] if hard else target
    loss = jax.jit(TC(hard_targets=hard).loss)(Outputs(logits, None), None, batch)
    np.testing.assert_allclose(loss, -(target * np.log(softmax(logits, 1))).sum(1), rtol=1e-5)


def test_dkdhtl_uses_the_label_alone_where_the_teacher_gave_no_answer():
    batch = kdjax.Batch(
        None, np.ones(1, bool), np.array([1]), Answers(np.zeros((1, 2)), ((0, 1),), 2)
    )
    loss = jax.jit(DKDHTL(lam=0.1, delta=0.2).loss)(Outputs(np.zeros((1, 2)), None), None, batch)
    assert loss[0] == pytest.approx(np.log(2))


def test_uhc_warns_at_the_caller_of_disjoint_teachers_and_untaught_classes(blobs, blob_teacher):
    teachers = [blob_teacher([0, 1]), blob_teacher([2, 3])]
    options = LINEAR | {"steps": 1, "optimizer": optax.sgd(0.1), "classes": [0, 1, 2, 3, 9]}
    with pytest.warns(UserWarning) as caught:
        kdjax.fit(blobs[0], teachers=teachers, method="uhc", **options)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "disjoint" in messages and "classes [9]" in messages
    assert "learning_rate= is not used" in messages  # which is said far from the method
    assert {warning.filename for warning in caught} == {__file__}


class Parity(Stage):
    """Learns whether the class is odd."""

    def prepare(self, problem, earlier):
        return Targets(problem.labels % 2, where=problem.labelled, outputs=2)

    def loss(self, outputs, extra, batch):
        return losses.label_loss(outputs.logits, batch.targets)


class Hinted(Method):
    """Learns the labels, while its own probe reads the first stage's answer off the features."""

    hint: float = 1.0

    def stages(self):
        return [Parity(), self]

    def prepare(self, problem, earlier):
        assert problem.rows.max() < 100  # no validation row
        return Targets({"odd": softmax(earlier[0](problem.x).logits, axis=1)})

    def init_extra(self, key, outputs, batch):
        return {"probe": 0.01 * jax.random.normal(key, (outputs.features.shape[-1], 2))}

    def loss(self, outputs, extra, batch):
        probed = losses.label_loss(outputs.features @ extra["probe"], batch.targets["odd"])
        return losses.label_loss(outputs.logits, batch.labels) + self.hint * probed


@pytest.mark.slow
def test_a_two_stage_method_with_parameters_of_its_own(blobs):
    x, y = blobs
    split = kdjax.Split(np.arange(100), validation=np.arange(100, 120))
    result = kdjax.sweep(x, y, method=Hinted(), grid={"hint": [0, 1]}, splits={"a": split}, **QUICK)
    assert result.table["method"].tolist() == ["Hinted"] * 2
    assert (result.table["val_accuracy"] > 0.9).all()
    # An untrained probe would leave a loss of ln 2.
    assert result.table["train_loss"][1] < 0.1
    assert "probe" not in str(result.best.variables)
