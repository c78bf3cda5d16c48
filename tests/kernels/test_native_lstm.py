"""The C++ LSTM against float64 NumPy, with each set of instructions that this processor has."""

import functools

import chex
import jax
import numpy as np
import pytest

from kdjax.kernels import Cell, lstm
from tests.kernels.test_lstm import Shape, assert_matches_float64, evaluate, problem, textbook

pytestmark = pytest.mark.usefixtures("native")
natively = functools.partial(lstm, implementation="native")

SHAPES = {
    "one of everything": Shape(1, 1, 1, 1),
    "several chunks of steps": Shape(8, 37, 1, 8, layers=2),
    "sixteen units": Shape(8, 10, 1, 16, layers=2),
    "padded, stacked, both ways, masked": Shape(11, 6, 3, 5, layers=3, directions=2, masked=True),
    "wide input": Shape(15, 11, 21, 16, directions=2, masked=True),
    "a vector and a half": Shape(6, 9, 2, 24, layers=2, directions=2),
    "more blocks than parts": Shape(77, 3, 1, 8, masked=True),
    "the most units": Shape(3, 5, 2, 128),
}


@pytest.mark.parametrize("name", SHAPES)
def test_values_and_gradients(instructions, name):
    inputs = problem(SHAPES[name])
    # With no `jit` around both passes, what is saved has its own memory for a sanitiser to watch.
    forward = jax.jit(lambda layers, x: natively(layers, x, inputs[2]))
    output, pull_back = jax.vjp(forward, *inputs[:2])
    assert_matches_float64(jax.device_get((output, *pull_back(np.cos(output)))), *inputs)
    # Prediction saves nothing, and so lays out its memory differently.
    np.testing.assert_array_equal(forward(*inputs[:2]), output)


def test_every_steps_state_and_its_gradients_equal_the_scans(instructions):
    layers, x, lengths = problem(SHAPES["padded, stacked, both ways, masked"])
    actual = every_state("native", layers, x, lengths)
    chex.assert_trees_all_close(actual, every_state_by_scan(), rtol=1e-4, atol=1e-5)


def every_state(implementation, layers, x, lengths):
    states = functools.partial(
        lstm, lengths=lengths, implementation=implementation, every_step=True
    )
    output, pull_back = jax.vjp(jax.jit(states), layers, x)
    return output, pull_back(np.cos(output))


@functools.cache
def every_state_by_scan():
    return every_state("scan", *problem(SHAPES["padded, stacked, both ways, masked"]))


def test_layers_of_different_sizes_and_lengths_out_of_range(instructions):
    [first], x, _ = problem(Shape(9, 4, 3, 10, directions=2))
    [second], _, _ = problem(Shape(9, 4, 20, 3))
    lengths = np.array([-1, 0, 0, 0, 0, 0, 0, 0, 99])  # The first block has no steps at all.
    result = jax.jit(functools.partial(evaluate, "native"))([first, second], x, lengths)
    assert_matches_float64(jax.device_get(result), [first, second], x, lengths.clip(0, 4))


def test_tanh_is_accurate_to_float32(instructions):
    # With open gates, one step gives tanh(tanh(x)).
    kernel, bias = np.float32([[0, 0, 1, 0]]), np.float32([30, 0, 0, 30])
    x = np.concatenate([np.geomspace(1e-30, 1e30, 2000), np.linspace(-10, 10, 20000)]).astype("f4")
    actual = natively([[Cell(kernel, 0 * kernel, bias)]], x[:, None, None])
    np.testing.assert_allclose(actual[:, 0], np.tanh(np.tanh(x.astype(float))), rtol=5e-7)


def test_nan_stays_in_its_row_and_infinity_saturates(instructions):
    layers, x, _ = problem(Shape(4, 3, 1, 3, layers=2))
    x[1, 1], x[2, 0] = np.nan, np.inf
    with np.errstate(over="ignore"):
        expected = textbook(layers, x.astype(float), None)
    assert np.isnan(expected).any(axis=1).tolist() == [False, True, False, False]
    np.testing.assert_allclose(natively(layers, x), expected, atol=1e-6)


def test_vanishing_gradients_never_become_denormal():
    """Arithmetic on denormal numbers is many times slower. The batch is large enough to share."""
    layers, x, _ = problem(Shape(64, 400, 1, 8))
    dx = np.abs(jax.jit(jax.grad(lambda x: natively(layers, x).sum()))(x))
    assert 0 < np.count_nonzero(dx) < dx.size
    assert np.count_nonzero(dx.view(np.int32) >> 23) == np.count_nonzero(dx.view(np.int32))


@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [
        (Shape(2, 3, 1, 129), "float32", "at most 128 hidden units"),
        (Shape(2, 3, 1, 2), "bfloat16", "needs float32"),
        (Shape(0, 3, 1, 2), "float32", "non-empty"),
    ],
)
def test_what_it_cannot_run_goes_to_the_scan(shape, dtype, message):
    inputs = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, dtype), problem(shape))
    assert "kdjax" not in str(jax.make_jaxpr(lambda *a: lstm(*a))(*inputs))
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(natively, *inputs)
