"""The losses on logits, on a top k and on output layers, against float64."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, rel_entr, softmax

from benchmarks import losses as benchmark
from kdjax import losses

ROWS, CLASSES = 7, 11
EVERY_ROW = np.ones(ROWS, bool)
IDS = np.random.default_rng(0).random((ROWS, CLASSES)).argsort()[:, :4].astype("i4")


def kl(z, v, t=1.0):
    t = np.asarray(t)[..., None]
    return (t**2 * rel_entr(softmax(v / t, -1), softmax(z / t, -1))).sum(-1)


def js(z, v, t, beta):
    p, q = softmax(v / t, -1), softmax(z / t, -1)
    m = beta * p + (1 - beta) * q
    return t**2 * (beta * rel_entr(p, m) + (1 - beta) * rel_entr(q, m)).sum(-1)


def top_k(z, log_probs, ids=IDS):
    p, q = np.exp(log_probs), np.take_along_axis(softmax(z, -1), ids, -1)
    return rel_entr(p, q).sum(-1) + rel_entr(1 - p.sum(-1), 1 - q.sum(-1))


def logits(rng):
    return 2 * rng.normal(size=(ROWS, CLASSES))


def two_logits(rng):
    return logits(rng), logits(rng), rng.uniform(0.5, 4)


def listed(v):
    return np.take_along_axis(log_softmax(v, -1), IDS, -1)


def layers(rng):
    shapes = (ROWS, 3), (3, CLASSES), (ROWS, 5), (5, CLASSES)
    return *(rng.normal(size=shape) for shape in shapes), rng.uniform(0.5, 4, ROWS)


def with_temperature(loss, **options):
    return lambda *args, where=None: loss(*args[:-1], temperature=args[-1], where=where, **options)


#: The loss, its float64 version, and a maker of their arguments.
LOSSES = {
    "forward": (with_temperature(losses.logit_kl_loss), kl, two_logits),
    "reverse": (
        with_temperature(losses.logit_kl_loss, reverse=True),
        lambda z, v, t: kl(v, z, t),
        two_logits,
    ),
    "js": (
        lambda z, v, t, beta, where=None: losses.js_loss(
            z, v, temperature=t, beta=beta, where=where
        ),
        js,
        lambda rng: (*two_logits(rng), rng.uniform(0.01, 0.99)),
    ),
    "top k": (
        lambda z, log_probs, where=None: losses.top_k_kl_loss(z, IDS, log_probs, where=where),
        top_k,
        lambda rng: (logits(rng), listed(logits(rng) / 2)),
    ),
    "linear": (
        with_temperature(losses.linear_kl_loss),
        lambda h, w, g, u, t: kl(h @ w, g @ u, t),
        layers,
    ),
    "linear, reverse": (
        with_temperature(losses.linear_kl_loss, reverse=True),
        lambda h, w, g, u, t: kl(g @ u, h @ w, t),
        layers,
    ),
}
WEIGHTS = np.linspace(0.5, 2, ROWS, dtype="f4")


def sample(name, seed=0):
    return list(LOSSES[name][2](np.random.default_rng(seed)))


@functools.cache
def compiled(name):
    def total(args, where):
        rows = LOSSES[name][0](*args, where=where)
        return rows @ WEIGHTS, rows

    return jax.jit(jax.grad(total, has_aux=True))


def run(name, args, where=EVERY_ROW):
    """The rows' losses, and their weighted sum's gradient in every argument."""
    with jax.numpy_dtype_promotion("strict"):
        gradients, rows = compiled(name)([np.asarray(x, "f4") for x in args], where)
    return jax.device_get((rows, gradients))


@pytest.mark.parametrize("name", LOSSES)
@given(seed=st.integers(0, 1000))
def test_values_and_the_gradient_in_each_argument(name, seed):
    args, reference = sample(name, seed), LOSSES[name][1]
    rows, gradients = run(name, args)
    np.testing.assert_allclose(rows, reference(*args), rtol=1e-4, atol=1e-5)
    for i, gradient in enumerate(gradients):
        step = np.random.default_rng(seed + 1).normal(size=gradient.shape)
        up, down = (reference(*args[:i], args[i] + h * step, *args[i + 1 :]) for h in (1e-6, -1e-6))
        slope = (up - down) @ WEIGHTS / 2e-6
        assert (gradient * step).sum() == pytest.approx(slope, rel=1e-3, abs=2e-4)


class TestTransformations(chex.TestCase):
    @chex.variants(with_jit=True, with_pmap=True)
    @pytest.mark.slow
    def test_half_precision_is_computed_in_float32(self):
        for name, dtype in {
            "forward": jnp.float16,
            "js": jnp.bfloat16,
            "top k": jnp.bfloat16,
            "linear": jnp.float16,
        }.items():
            args = [np.asarray(x).astype(dtype) for x in sample(name)]
            rows = self.variant(LOSSES[name][0])(*args)
            chex.assert_type(rows, jnp.float32)
            expected = LOSSES[name][1](*(x.astype("f8") for x in args))
            np.testing.assert_allclose(rows, expected, rtol=1e-4, atol=1e-5, err_msg=name)

    @chex.variants(with_jit=True, without_jit=True)
    def test_a_float16_softmax_would_underflow_but_the_loss_does_not(self):
        teacher = np.zeros(50_257, "f2")
        student = np.where(np.arange(50_257) == 0, 20, 0).astype("f2")
        loss = self.variant(losses.logit_kl_loss)(student, teacher)
        np.testing.assert_allclose(loss, kl(student.astype("f8"), teacher.astype("f8")), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["forward", "js", "top k", "linear"])
def test_vmap_and_forward_mode(name):
    samples = [sample(name, seed) for seed in range(2)]
    stacked = [np.stack(arg, dtype="f4") for arg in zip(*samples, strict=True)]
    rows, slopes = jax.jit(jax.vmap(lambda *x: jax.jvp(LOSSES[name][0], x, x)))(*stacked)
    for args, row, slope in zip(samples, rows, slopes, strict=True):
        expected, gradients = run(name, args)
        np.testing.assert_allclose(row, expected, rtol=1e-5, atol=1e-6)
        change = sum(np.sum(g * x) for g, x in zip(gradients, args, strict=True))
        assert slope @ WEIGHTS == pytest.approx(change, rel=1e-3, abs=1e-4)


def test_the_second_derivative_is_the_softmaxs():
    z, v = np.array([1, 0, -1, -np.inf]), np.array([0, 2, -np.inf, -np.inf])
    q = softmax(z)
    hessian = jax.jit(jax.hessian(losses.logit_kl_loss))(z, v)
    np.testing.assert_allclose(hessian, np.diag(q) - np.outer(q, q), atol=1e-6)


def test_the_second_derivative_of_js_survives_a_class_that_both_sides_lack():
    z, v, step = np.array([1, 0, -np.inf]), np.array([0, 2, -np.inf]), np.array([1e-3, 0, 0])
    down, at, up = (js(z + n * step, v, 1, 0.5) for n in (-1, 0, 1))
    expected = (up - 2 * at + down) / 1e-6 * np.outer([1, -1, 0], [1, -1, 0])
    np.testing.assert_allclose(jax.jit(jax.hessian(losses.js_loss))(z, v), expected, atol=1e-6)


def test_float64_stays_float64():
    z, v, _ = sample("forward")
    with jax.enable_x64():
        rows = jax.jit(losses.logit_kl_loss)(z.astype("f4"), v)
    np.testing.assert_allclose(rows, kl(z.astype("f4").astype("f8"), v), rtol=1e-12)


@pytest.mark.parametrize("name", LOSSES)
def test_a_masked_row_gives_zero_and_no_gradient_whatever_it_holds(name):
    args, where = sample(name), np.arange(ROWS) != 2
    expected = run(name, args, where)
    np.testing.assert_allclose(expected[0], LOSSES[name][1](*args) * where, rtol=1e-4)
    by_row = [i for i, x in enumerate(args) if np.shape(x)[:1] == (ROWS,)]
    for i in by_row:
        args[i][2] = np.nan
    rows, gradients = run(name, args, where)
    chex.assert_tree_all_finite(gradients)
    chex.assert_trees_all_equal((rows, gradients), expected)
    assert not any(gradients[i][2].any() for i in by_row)
    assert np.isnan(run(name, args)[0]).tolist() == (~where).tolist()


@pytest.mark.parametrize("name", ["forward", "reverse", "js"])
@pytest.mark.parametrize("mask", [-np.inf, np.finfo("f4").min, -1e9])
@pytest.mark.parametrize("t", [0.5, 2.0])
def test_masked_classes_are_exact(name, mask, t):
    z, v, _, *beta = sample(name)
    z[:, 0] = v[:, 0] = mask
    if name != "reverse":
        v[:, 1] = mask
    if name != "forward":
        z[:, 2] = mask
    rows, gradients = run(name, [z, v, t, *beta])
    up, expected, down = (LOSSES[name][1](z, v, t + h, *beta) for h in (1e-6, 0, -1e-6))
    np.testing.assert_allclose(rows, expected, rtol=1e-4)
    chex.assert_tree_all_finite(gradients)
    assert not gradients[0][:, 0].any() and not gradients[1][:, 0].any()
    assert gradients[2] == pytest.approx((up - down) @ WEIGHTS / 2e-6, rel=1e-3, abs=1e-4)


def test_a_class_that_only_the_student_lacks_is_infinite_and_an_empty_teacher_is_zero():
    z, v, t = sample("forward")
    z[0, 3], v[1] = -np.inf, -np.inf
    rows, gradients = run("forward", [z, v, t])
    assert rows[:2].tolist() == [np.inf, 0]
    assert np.isfinite(gradients[0]).all() and not gradients[0][1].any()


@pytest.mark.parametrize(("beta", "name"), [(0, "forward"), (1, "reverse")])
def test_js_is_a_kl_at_each_end(beta, name):
    args = sample(name)
    args[0][:, 0] = args[1][:, 0] = args[1 - beta][:, 1] = -np.inf
    rows, gradients = run("js", [*args, beta])
    chex.assert_trees_all_close((rows, gradients[:3]), run(name, args), rtol=1e-4, atol=1e-4)
    assert np.isfinite(gradients[3])


@pytest.mark.parametrize("beta", [-0.1, 1.1])
def test_js_is_nan_past_either_end(beta):
    assert np.isnan(run("js", [*sample("forward"), beta])[0]).all()


top_k_row = jax.jit(jax.value_and_grad(losses.top_k_kl_loss, (0, 2)))
Z, NO = np.array([1.0, 0, -1, 2]), -np.inf
A, B, C = np.log([0.5, 0.25, 0.125])
TWO_LISTED = top_k(Z, np.array([A, B]), np.array([3, 0]))
ONLY_TWO = kl(Z, np.array([A, NO, NO, A]))
#: The student's logits, the ids, the teacher's log-probabilities, and the loss.
ANSWERS = {
    "padded with -inf": (Z, [3, 0, 0, 99], [A, B, NO, NO], TWO_LISTED),
    "padded with negative ids": (Z, [-1, 3, 0, -100], [0, A, B, np.nan], TWO_LISTED),
    "padded with a low value": (Z, [0, 3, 0, 0], [-9999, A, B, -1e9], TWO_LISTED),
    "padded with -9999": (Z, [3, 0, 1, 99], [A, B, -9999, -9999], TWO_LISTED),
    "with -9999 in bfloat16, and -999": (Z, [3, 0, 1, 2], [A, B, -9984, -999], TWO_LISTED),
    "with the lowest floats": (Z, [3, 0, 1, 2], [A, B, -65504, np.finfo("f4").min], TWO_LISTED),
    "nothing but -9999": (Z, range(4), [-9999] * 4, 0),
    "repeated": (Z, [3, 0, 0, 3], [A, B, B, C], TWO_LISTED),
    "nothing listed": (Z, [-1] * 4, [NO] * 4, 0),
    "all the mass": (Z, [3, 0, -1, -1], [A, A, NO, NO], ONLY_TWO),
    "more than all the mass": (Z, [3, 0, -1, -1], [A + 1e-3, A + 1e-3, NO, NO], ONLY_TWO),
    "one class": (Z, [3, -1, -1, -1], [0, NO, NO, NO], -log_softmax(Z)[3]),
    "every class, rounded": (Z, range(4), log_softmax(Z) - 1e-3, 0),
    "no rest on either side": ([0, NO, NO, 0], [3, 0, 1, -1], [A - 1e-3, A - 1e-3, NO, NO], 0),
    "a rest within rounding": ([0, -1e9, -1e9, 0], [3, 0, 1, -1], [A, A - 3e-7, NO, NO], 0),
    "a confident student": ([200, 0, 0, 0], [0, -1, -1, -1], [A] * 4, 100 + A - np.log(3) / 2),
}


@pytest.mark.parametrize(("z", "ids", "log_probs", "expected"), ANSWERS.values(), ids=ANSWERS)
def test_top_k_answers(z, ids, log_probs, expected):
    loss, gradients = top_k_row(np.array(z, "f4"), np.array(ids), np.array(log_probs, "f4"))
    assert loss == pytest.approx(expected, rel=1e-5, abs=1e-6)
    chex.assert_tree_all_finite(gradients)


@pytest.mark.parametrize(
    ("z", "ids", "log_probs", "expected"),
    [
        (Z, [3, 4, -1, -1], [A, B, NO, NO], np.nan),
        (Z, [3, 3, -1, -1], [A, np.nan, NO, NO], np.nan),
        ([NO, 0, 0, 0], [3, 0, -1, -1], [A, B, NO, NO], np.inf),
        ([0, NO, NO, 0], [3, 0, -1, -1], [A, B, NO, NO], np.inf),
    ],
)
def test_top_k_hides_no_fault(z, ids, log_probs, expected):
    loss, _ = top_k_row(np.array(z, "f4"), np.array(ids), np.array(log_probs, "f4"))
    np.testing.assert_equal(float(loss), expected)


def test_top_k_is_least_at_the_teacher_and_bounds_the_whole_kl():
    z, v, _ = sample("forward")
    rows, gradients = run("top k", [v + 3, listed(v)])
    np.testing.assert_allclose(rows, 0, atol=1e-6)
    np.testing.assert_allclose(gradients[0], 0, atol=1e-6)
    assert (run("top k", [z, listed(v)])[0] <= kl(z, v)).all()


@pytest.mark.parametrize("batch", [(), (0,), (3, 7), (5, 1, 2)], ids=str)
def test_any_batch_axes_may_lead(batch):
    rng, (_, w, _, u, _) = np.random.default_rng(0), sample("linear")
    h, g = rng.normal(size=(*batch, 3)), rng.normal(size=(*batch, 5))
    rows = jax.jit(functools.partial(losses.linear_kl_loss, chunk_size=2))(h, w, g, u)
    chex.assert_shape(rows, batch)
    np.testing.assert_allclose(rows, kl(h @ w, g @ u), rtol=1e-4)


@pytest.mark.parametrize(
    ("loss", "shapes", "cause"),
    [
        (losses.logit_kl_loss, [(2, 1), (2, 3)], "teacher_logits"),
        (losses.js_loss, [(2, 3), (3,)], "teacher_logits"),
        (losses.top_k_kl_loss, [(2, 5), (3,), (3,)], "ids"),
        (losses.top_k_kl_loss, [(2, 5), (2, 3), (2, 1)], "teacher_log_probs"),
        (losses.linear_kl_loss, [(2, 3), (3,), (2, 4), (4, 5)], "student_kernel"),
        (losses.linear_kl_loss, [(2, 3), (5, 3), (2, 4), (4, 5)], "student_kernel"),
        (losses.linear_kl_loss, [(2, 3), (3, 5), (1, 4), (4, 5)], "teacher_features"),
        (losses.linear_kl_loss, [(2, 3), (3, 5), (2, 4), (3, 5)], "teacher_kernel"),
    ],
)
def test_shapes_are_never_broadcast(loss, shapes, cause):
    with pytest.raises(ValueError, match=cause):
        jax.eval_shape(loss, *(np.zeros(shape, "i4") for shape in shapes))


def test_swapped_ids_and_log_probs_are_refused():
    with pytest.raises(ValueError, match="ids must be integers"):
        jax.eval_shape(losses.top_k_kl_loss, Z, np.array([A, B]), np.array([3, 0]))


@pytest.mark.slow
def test_planned_memory_at_gpt2s_vocabulary(optimised):
    planned = {
        str(who): benchmark.mebibytes(benchmark.compiled(who, benchmark.GPT2))
        for who in benchmark.CONTENDERS
        if who.timed and who.name != "optax"
    }
    assert planned["logits: `logit_kl_loss`"] <= planned["logits: two lines of JAX"]
    for fused in "`linear_kl_loss`", "`mean_linear_kl_loss`":
        assert 8 * planned[f"layers: {fused}"] <= planned["layers: two lines of JAX"]
    top_k = "layer, top 20: `{}top_k_kl_loss`"
    assert 8 * planned[top_k.format("linear_")] <= planned[top_k.format("")]


@pytest.mark.slow
def test_the_fused_kernels_of_a_large_vocabulary_keep_infinities_and_nans(optimised):
    z, v = 3 * np.random.default_rng(0).standard_normal((2, 16, 50_257), "f4")
    z[:, :100] = v[:, :200] = z[0, 300] = v[1] = -np.inf
    z[2, 300] = v[3, 300] = np.nan
    rows = jax.jit(losses.logit_kl_loss)(z, v)
    gradient = jax.jit(jax.grad(lambda z, v: losses.logit_kl_loss(z, v).sum()))(z, v)
    assert rows[:2].tolist() == [np.inf, 0]
    assert not np.isfinite(rows[2:4]).any() and np.isnan(gradient[2:4]).all()
    z, v = z[4:].astype("f8"), v[4:].astype("f8")
    np.testing.assert_allclose(rows[4:], kl(z, v), rtol=1e-5)
    np.testing.assert_allclose(gradient[4:], softmax(z, -1) - softmax(v, -1), atol=1e-5)
