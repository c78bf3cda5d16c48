import numpy as np
import optax
import pytest

import kdjax
from kdjax.methods import Auto, DawidSkene, Vote
from kdjax.models import MLP

LINEAR = {"model": MLP(layers=0), "steps": 100, "learning_rate": 0.5, "optimizer": optax.sgd}
NONE = [np.nan] * 2


def test_a_vote_shares_ties_and_yields_to_labels(prepare):
    teachers = [
        np.array([[0.6, 0.4], [0.6, 0.4], NONE, [0.9, 0.1], NONE]),
        np.array([[0.6, 0.4], [0.0, 1.0], NONE, [0.9, 0.1], NONE]),
        np.array([[0.0, 1.0], NONE, NONE, [0.9, 0.1], NONE]),
    ]
    x, y = np.eye(5), [None, None, None, 1, 0]
    hard, soft = (prepare(Vote(soft), x, y, teachers, classes=[0, 1]) for soft in (False, True))
    assert hard.where.tolist() == soft.where.tolist() == [True, True, False, True, True]
    np.testing.assert_allclose(hard.arrays[hard.where], [[1, 0], [0.5, 0.5], [0, 1], [1, 0]])
    np.testing.assert_allclose(soft.arrays[:2], [[0.4, 0.6], [0.3, 0.7]], rtol=1e-6)


def test_dawid_skene_finds_the_posterior_of_the_true_model(prepare):
    rng = np.random.default_rng(0)
    prior, accuracies = [0.5, 0.3, 0.2], [0.9, 0.6, 0.6, 0.5, 0.1]
    y = rng.choice(3, 6000, p=prior)
    teachers, posterior = [], np.tile(prior, (len(y), 1))
    for accuracy in accuracies:
        confusion = np.where(np.eye(3), accuracy, (1 - accuracy) / 2)
        said = (rng.random((len(y), 1)) > confusion[y].cumsum(1)).sum(1)
        speaks = rng.random((len(y), 1)) < 0.8
        teachers.append(np.where(speaks, np.eye(3)[said], np.nan))
        posterior *= np.where(speaks, confusion[:, said].T, 1)
    posterior /= posterior.sum(1, keepdims=True)
    found, voted = (prepare(m, y[:, None], None, teachers) for m in (DawidSkene(), Vote()))
    assert np.abs(found.arrays - posterior)[found.where].mean() < 0.015
    assert np.mean(found.arrays.argmax(1) == y) > np.mean(voted.arrays.argmax(1) == y) + 0.1


@pytest.mark.parametrize("method", [Auto(), Vote(), DawidSkene()], ids=lambda method: method.name)
def test_the_answers_about_augmented_rows_are_used(blobs, blob_teacher, method):
    def mixup(rows, rng):
        share = rng.uniform(0, 0.5, (len(rows), 1))  # so the other row's class prevails
        return share * rows + (1 - share) * rng.permutation(rows)

    x, y = blobs
    student = kdjax.fit(
        x,
        np.where(np.arange(len(y)) < 60, y, None),
        teachers=blob_teacher(range(4)),
        method=method,
        augment=mixup,
        **LINEAR,
    )
    assert student.predict_proba(x)[np.arange(len(y)), y].mean() > 0.85


def test_a_label_survives_augmentation_that_leaves_the_answer_alone(blobs):
    x, y = blobs
    student = kdjax.fit(
        x,
        y,
        teachers=kdjax.Teacher(lambda rows: np.tile([1.0, 0, 0, 0], (len(rows), 1)), range(4)),
        method="vote",
        augment=lambda rows, rng: rows + rng.normal(0, 0.1, rows.shape),
        **LINEAR,
    )
    assert np.mean(student.predict(x) == y) > 0.95
