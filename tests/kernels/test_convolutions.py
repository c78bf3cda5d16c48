"""Every implementation of each convolution against float64 NumPy."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kdjax.kernels.convolutions import conv1d, depthwise_conv1d, pooled_conv2d
from kdjax.models import CNN, Conv1D


def textbook_pooled(x, kernel):
    patches = np.lib.stride_tricks.sliding_window_view(x, kernel.shape[:2], (1, 2))
    y = np.einsum("nhwcij,ijco->nhwo", patches, kernel)
    height, width = y.shape[1] // 2, y.shape[2] // 2
    # NumPy orders complex numbers by their real parts first, which is what a complex step needs.
    return y[:, : 2 * height, : 2 * width].reshape(len(x), height, 2, width, 2, -1).max((2, 4))


def textbook_series(x, kernel, dilation, product):
    reach, steps = (len(kernel) - 1) * dilation, x.shape[1]
    x = np.pad(x, [(0, 0), (reach // 2, reach - reach // 2), (0, 0)])
    return sum(product(x[:, k * dilation :][:, :steps], tap) for k, tap in enumerate(kernel))


def series(dilation, depthwise=False):
    ours, product = (depthwise_conv1d, np.multiply) if depthwise else (conv1d, np.matmul)
    theirs = functools.partial(textbook_series, dilation=dilation, product=product)
    return functools.partial(ours, dilation=dilation), theirs


POOLED = pooled_conv2d, textbook_pooled
CASES = {
    "grey image, odd margins": (*POOLED, (3, 17, 15, 1), (3, 3, 1, 5)),
    "many channels, several parts": (*POOLED, (19, 6, 8, 9), (3, 3, 9, 40)),
    "long even kernel": (*series(1), (2, 131, 1), (10, 1, 32)),
    "dilated": (*series(3), (9, 14, 16), (4, 16, 11)),
    "pointwise": (*series(1), (1, 7, 3), (1, 3, 8)),
    "depthwise": (*series(3, True), (9, 23, 24), (6, 1, 24)),
    "depthwise, reaching past both ends": (*series(4, True), (2, 3, 5), (5, 1, 5)),
}


def arrays(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def check(name, implementation):
    ours, textbook, *shapes = CASES[name]
    inputs = arrays(*shapes)
    exact = [array.astype(float) for array in inputs]
    [cotangent] = arrays(textbook(*exact).shape)

    @jax.jit
    def evaluate(*inputs):
        convolve = functools.partial(ours, implementation=implementation)
        output, pull_back = jax.vjp(convolve, *inputs)
        return convolve(*inputs), output, pull_back(cotangent)

    predicted, output, gradients = jax.device_get(evaluate(*inputs))
    np.testing.assert_allclose([predicted, output], [textbook(*exact)] * 2, atol=3e-5)
    for index, gradient in enumerate(gradients):
        direction = np.random.default_rng(1).normal(size=gradient.shape)
        moved = [*exact[:index], exact[index] + 1e-30j * direction, *exact[index + 1 :]]
        expected = np.vdot(cotangent, textbook(*moved).imag) / 1e-30
        assert abs(np.vdot(gradient, direction) - expected) <= 1e-5 * np.linalg.norm(gradient)
    return output, gradients


@pytest.mark.parametrize("name", CASES)
def test_native_values_and_gradients(instructions, name):
    check(name, "native")


@pytest.mark.parametrize("name", CASES)
def test_xla_and_products(name):
    chex.assert_trees_all_close(check(name, "xla"), check(name, "products"), atol=1e-4)


@pytest.mark.parametrize("model", [CNN, Conv1D])
def test_side_by_side_the_default_is_products_and_a_choice_stands(model):
    assert model().side_by_side().portable() == model(implementation="products")
    assert model(implementation="xla").side_by_side() == model(implementation="xla")


def test_pooling_shows_nan_from_any_corner(instructions):
    x = np.where(np.eye(4), np.nan, 1).astype("f4").reshape(4, 2, 2, 1)
    assert np.isnan(pooled_conv2d(x, np.ones((1, 1, 1, 8), "f4"), implementation="native")).all()


def test_bad_arguments(native):
    x, kernel = jnp.ones((1, 4, 1), jnp.bfloat16), jnp.ones((3, 1, 2), jnp.bfloat16)
    assert jax.eval_shape(conv1d, x, kernel).dtype == jnp.bfloat16
    for options, message in [
        ({"implementation": "native"}, "needs float32"),
        ({"implementation": "scan"}, "not 'scan'"),
        ({"dilation": 0}, "1 or more"),
    ]:
        with pytest.raises(ValueError, match=message):
            conv1d(x, kernel, **options)


@pytest.mark.slow
def test_the_cnn_is_its_portable_form_in_both_modes_of_differentiation(native):
    model, [x] = CNN((5, 3), 2), arrays((3, 10, 11, 1))
    runs = jax.jit(jax.vmap(model.init, (0, None)))(jax.random.split(jax.random.key(0), 2), x)

    def derivatives(model):
        def loss(variables):
            return jnp.sin(model.apply(variables, x).logits).sum()

        # Each run's gradient, the Hessian's product with its weights, and a forward derivative.
        return jax.vmap(lambda v: (jax.jvp(jax.grad(loss), [v], [v]), jax.jvp(loss, [v], [v])))

    ours, portable = (jax.jit(derivatives(m)).lower(runs) for m in (model, model.portable()))
    assert "custom_call" in ours.as_text() and "custom_call" not in portable.as_text()
    chex.assert_trees_all_close(ours.compile()(runs), portable.compile()(runs), atol=1e-4)
    assert model.loops_on_cpu(x.shape[1:]) and not model.portable().loops_on_cpu(x.shape[1:])
