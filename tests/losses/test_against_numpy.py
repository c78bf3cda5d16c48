"""Every loss against a plain float64 version, and the contract that they share."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import rel_entr, softmax
from scipy.stats import zscore

from kdjax import losses
from kdjax.teachers.outputs import DECODERS

KNOWN = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1]], bool)


def soft(p, t):
    return p ** (1 / t) / (p ** (1 / t)).sum(-1, keepdims=True)


def cross(z, p, t):
    return -(soft(p, t) * np.log(softmax(z / t, -1))).sum(-1)


def dynamic(z, p, y, t):
    alpha = 0.2 + 0.5 * (1 - p[np.arange(len(y)), y])
    return alpha * cross(z, np.eye(5)[y], 1) + (1 - alpha) * cross(z, p, t)


def decoupled(z, p, y, t):
    out = []
    for q, s, label in zip(softmax(z / t, -1), soft(p, t), y, strict=True):
        q_rest, s_rest = np.delete(q, label), np.delete(s, label)
        target = rel_entr([s[label], s_rest.sum()], [q[label], q_rest.sum()]).sum()
        out.append(target + 8 * rel_entr(s_rest / s_rest.sum(), q_rest / q_rest.sum()).sum())
    return t**2 * np.array(out)


def dist(z, p, y, t):
    q, s = softmax(z / t, -1), soft(p, t)
    rows = [np.corrcoef(a, b)[0, 1] for a, b in zip(q, s, strict=True)]
    classes = np.mean([np.corrcoef(a, b)[0, 1] for a, b in zip(q.T, s.T, strict=True)])
    return t**2 * (2 - np.array(rows) - classes)


def standardised(z, p, y, t):
    rows = [(zscore(np.log(b[b > 0])), zscore(a[b > 0])) for a, b in zip(z, p, strict=True)]
    return [t**2 * rel_entr(softmax(b / t), softmax(a / t)).sum() for b, a in rows]


def ignoring_labels(loss):
    return lambda z, p, y, **options: loss(z, p, **options)


def uhc(z, p, y, **options):
    return losses.uhc_loss(z, p[..., None, :].repeat(2, -2), KNOWN, **options)


LOSSES = {
    "distillation": (ignoring_labels(losses.distillation_loss), lambda z, p, y, t: cross(z, p, t)),
    "dynamic": (functools.partial(losses.dynamic_kd_loss, lam=0.2, delta=0.5), dynamic),
    "uhc": (uhc, lambda z, p, y, t: sum(cross(z[:, k], p[:, k], t) for k in KNOWN)),
    "kl": (
        ignoring_labels(losses.kl_loss),
        lambda z, p, y, t: t**2 * rel_entr(soft(p, t), softmax(z / t, -1)).sum(-1),
    ),
    "decoupled": (losses.decoupled_kd_loss, decoupled),
    "dist": (ignoring_labels(losses.dist_loss), dist),
    "standardised": (ignoring_labels(losses.standardised_kd_loss), standardised),
}


@functools.cache
def compiled(name):
    """The rows' losses, and their sum's gradient in logits, probabilities and temperature."""

    def total(z, p, t, y, where):
        rows = LOSSES[name][0](z, p, y, temperature=t, where=where)
        return rows.sum(), rows

    return jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))


def sample(seed):
    """Six rows of five classes, each with one exact zero."""
    rng = np.random.default_rng(seed)
    p = rng.dirichlet(np.ones(5), 6) * (1 - np.eye(5)[np.arange(6) % 5])
    return 2 * rng.normal(size=(6, 5)), p / p.sum(1, keepdims=True), rng.integers(5, size=6)


@pytest.mark.parametrize("name", LOSSES)
@given(seed=st.integers(0, 1000), t=st.floats(0.5, 8))
def test_values_and_gradients(name, seed, t):
    (z, p, y), reference = sample(seed), LOSSES[name][1]
    (dz, dp, dt), rows = compiled(name)(z, p, t, y, np.ones(6, bool))
    np.testing.assert_allclose(rows, reference(z, p, y, t), rtol=2e-4, atol=2e-5 * t**2)
    step = 1e-6 * np.random.default_rng(seed).normal(size=z.shape)
    change = np.sum(reference(z + step, p * (1 + step), y, t + 1e-6)) - np.sum(
        reference(z, p, y, t)
    )
    predicted = (dz * step).sum() + (dp * p * step).sum() + dt * 1e-6
    assert predicted == pytest.approx(change, rel=5e-3, abs=2e-9 * t**2)


@pytest.mark.parametrize("name", LOSSES)
def test_a_masked_row_gives_zero_and_no_gradient_whatever_it_holds(name):
    (z, p, y), where = sample(0), np.arange(6) != 2
    expected = LOSSES[name][1](z[where], p[where], y[where], 2.0)
    z[2], p[2], y[2] = np.nan, np.nan, -100
    gradients, rows = compiled(name)(z, p, 2.0, y, where)
    np.testing.assert_allclose(rows[where], expected, rtol=1e-4, atol=1e-5)
    assert rows[2] == 0
    assert not gradients[0][2].any() and not gradients[1][2].any()
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize("name", LOSSES)
def test_one_hot_and_constant_rows_stay_finite(name):
    p = np.vstack([np.eye(5)[[2, 2, 2]], np.full((3, 5), 0.2)])
    z = np.where((p == 0) & (np.arange(6) == 0)[:, None], -np.inf, 0)
    gradients, rows = compiled(name)(z, p, 2.0, np.array([2, 2, 0, 0, 1, 2]), np.ones(6, bool))
    assert all(np.isfinite(x).all() for x in (rows, *gradients))


@pytest.mark.parametrize("name", ["dynamic", "decoupled"])
def test_a_label_outside_the_classes_gives_nan(name):
    z, p, _ = sample(0)
    _, rows = compiled(name)(z, p, 2.0, np.array([0, -100, -1, 5, 4, 1]), np.ones(6, bool))
    assert np.isnan(rows).tolist() == [False, True, True, True, False, False]


@pytest.mark.parametrize("name", LOSSES)
def test_any_batch_axes_may_lead(name):
    z, p, y = sample(1)
    loss = jax.jit(functools.partial(LOSSES[name][0], temperature=2.0))
    rows = loss(z.reshape(2, 3, 5), p.reshape(2, 3, 5), y.reshape(2, 3))
    np.testing.assert_allclose(rows.ravel(), LOSSES[name][1](z, p, y, 2.0), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_shapes_are_never_broadcast(name):
    z, p, y = sample(0)
    with pytest.raises(ValueError, match="shape"):
        LOSSES[name][0](z[:, :1], p, y, temperature=1.0)


def test_class_weights_stand_for_labels():
    z, p, y = sample(2)
    weights = np.eye(5)[y] * 0.75 + np.eye(5)[(y + 1) % 5] * 0.25
    loss, score = jax.jit(losses.label_loss), jax.jit(losses.consistency_score)
    np.testing.assert_allclose(loss(z, weights), cross(z, weights, 1), rtol=1e-5)
    np.testing.assert_allclose(score(p, weights), (p**weights).prod(1), rtol=1e-5)


@pytest.mark.parametrize("k", [1, 3, 5])
def test_top_k_smooth(k):
    p = sample(3)[1]
    top = p >= np.sort(p)[:, [-k]]
    rest = (1 - (p * top).sum(1, keepdims=True)) / max(5 - k, 1)
    np.testing.assert_allclose(
        jax.jit(losses.top_k_smooth)(p, k), np.where(top, p, rest), atol=1e-6
    )


@pytest.mark.parametrize("k", [2, 3, 5])
def test_top_k_smooth_completes_a_top_k_answer_as_a_teacher_does(k):
    answers = np.array([[0.5, 0.2, 0, 0, 0], [0, 0, 0.1, 0, 0], [0, 0.25, 0, 0.75, 0]] * 2)
    smoothed = jax.jit(losses.top_k_smooth)(answers, k)
    np.testing.assert_allclose(smoothed[0], [0.5, 0.2, 0.1, 0.1, 0.1], atol=1e-7)
    np.testing.assert_allclose(smoothed, DECODERS["top_k"](answers, None), atol=1e-7)


def test_top_k_smooth_keeps_the_zeros_of_a_complete_or_an_empty_row():
    rows = np.array([[0.7, 0.2999999, 0, 0, 0], [0, 0, 0, 0, 0]] * 3, "f4")
    np.testing.assert_array_equal(jax.jit(losses.top_k_smooth)(rows, 2), rows)
