"""Targets that are sampled from a teacher."""

import jax
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

from kdjax import losses

KEY, ROWS, DRAWS = jax.random.key(0), 4000, 6
sample = jax.jit(losses.sample_targets, static_argnums=2)


@pytest.fixture(scope="module")
def drawn():
    """One row of logits, and many sets of targets for it. The first four rows are special."""
    # With 26 classes, the blocks are padded in the middle as well as at the end.
    logits = np.random.default_rng(0).normal(size=26).astype("f4")
    logits[[0, 5, 6, 7]] = -np.inf, -np.inf, -1e9, np.finfo("f4").min
    rows = np.tile(logits, (ROWS, 1))
    rows[0], rows[1], rows[2, 3], rows[3, 4] = np.nan, -np.inf, np.nan, 100
    return logits, *jax.device_get(sample(KEY, rows, DRAWS, where=np.arange(ROWS) > 0))


def test_repeats_are_merged_and_padding_comes_last(drawn):
    ids, counts = drawn[1][3:], DRAWS * np.exp(drawn[2][3:])
    np.testing.assert_allclose(counts, counts.round(), atol=1e-5)
    assert (counts.round().sum(1) == DRAWS).all() and (np.diff(counts) <= 0).all()
    np.testing.assert_array_equal(ids == -1, counts == 0)
    assert all(len(set(row[row >= 0])) == (row >= 0).sum() for row in ids)


def test_masked_empty_faulty_and_certain_rows(drawn):
    _, ids, log_probs = drawn
    assert (ids[:2] == -1).all() and np.isneginf(log_probs[:2]).all()
    assert ids[2, 0] >= 0 and np.isnan(log_probs[2]).all()
    assert ids[3].tolist() == [4] + [-1] * (DRAWS - 1) and log_probs[3, 0] == 0


def test_classes_are_drawn_as_often_as_the_teacher_says(drawn):
    logits, ids, log_probs = drawn[0], drawn[1][4:], drawn[2][4:]
    probs = softmax(logits.astype("f8"))
    counts = np.bincount(ids[ids >= 0], (DRAWS * np.exp(log_probs[ids >= 0])).round(), len(probs))
    assert not counts[probs == 0].any()
    assert chisquare(counts[probs > 0], counts.sum() * probs[probs > 0]).pvalue > 0.01
    # The draws of one row are independent: this is how many classes such draws give.
    assert (ids >= 0).sum(1).mean() == pytest.approx(sum(1 - (1 - probs) ** DRAWS), abs=0.05)


def test_the_expected_gradient_is_that_of_the_full_kl(drawn):
    logits, ids, log_probs = drawn[0], drawn[1][4:], drawn[2][4:]
    student = np.linspace(-1, 1, len(logits), dtype="f4")

    def loss(student):
        return losses.top_k_kl_loss(jax.numpy.tile(student, (len(ids), 1)), ids, log_probs).mean()

    expected = softmax(student.astype("f8")) - softmax(logits.astype("f8"))
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(student), expected, atol=0.01)


@pytest.mark.parametrize(("shape", "k", "cause"), [((), 1, "logits"), ((3,), 0, "k must")])
def test_bad_arguments_are_refused(shape, k, cause):
    with pytest.raises(ValueError, match=cause):
        losses.sample_targets(KEY, np.zeros(shape), k)
