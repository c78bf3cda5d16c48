"""Whatever JAX could do with the scan, it can do with the native kernel that "auto" chooses."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from kdjax.kernels import lstm
from tests.kernels.test_lstm import Shape, assert_matches_float64, evaluate, problem, textbook

pytestmark = pytest.mark.usefixtures("native")

SHAPE = Shape(4, 3, 2, 2, masked=True)
INPUTS = LAYERS, X, LENGTHS = problem(SHAPE)
automatic = functools.partial(evaluate, "auto")


def stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def at(tree, *index):
    return jax.tree.map(lambda array: np.asarray(array)[index], tree)


def is_native(function, *args):
    return "custom_call @kdjax_backward" in jax.jit(function).lower(*args).as_text()


def test_without_jit():
    with jax.disable_jit(), jax.debug_nans(True):
        result = automatic(LAYERS, np.nan_to_num(X), LENGTHS)
    assert_matches_float64(result, *INPUTS)


def test_nested_vmap_over_some_arguments():
    weights = [problem(SHAPE, seed)[0] for seed in range(2)]
    rows = [problem(SHAPE, seed)[1:] for seed in range(3)]
    nested = jax.vmap(jax.vmap(automatic, (None, 0, 0)), (0, None, None))
    args = stacked(weights), *stacked(rows)
    assert is_native(nested, *args)
    results = jax.jit(nested)(*args)
    for i, j in np.ndindex(2, 3):
        assert_matches_float64(at(results, i, j), weights[i], *rows[j])


def test_the_gradient_of_a_vmap_sums_over_shared_weights():
    def loss(layers, x):
        alone = jax.vmap(lambda row, length: lstm(layers, row[None], length[None])[0])(x, LENGTHS)
        return jnp.sin(alone).sum(), alone

    gradients, output = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(LAYERS, X)
    assert_matches_float64((output, *gradients), *INPUTS)


def test_a_run_has_the_same_bits_alone_among_others_and_on_any_threads():
    problems = [problem(Shape(40, 50, 1, 16, layers=2), seed) for seed in range(4)]
    runs = jax.vmap(automatic)
    together = jax.jit(runs)(*stacked(problems))  # shares its rows among threads
    apart = jax.pmap(automatic)(*stacked(problems))  # has a thread for each device
    chex.assert_trees_all_equal(jax.device_get(together), jax.device_get(apart))
    for _ in range(5):
        chex.assert_trees_all_equal(jax.jit(automatic)(*problems[2]), at(together, 2))


def test_shard_map_with_replicated_weights():
    sharded = jax.shard_map(
        automatic,
        mesh=jax.make_mesh((2,), "d", (AxisType.Auto,)),
        in_specs=(P(), P("d"), P("d")),
        out_specs=(P("d"), P(), P("d")),
    )
    assert is_native(sharded, *INPUTS)
    assert_matches_float64(jax.device_get(jax.jit(sharded)(*INPUTS)), *INPUTS)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_the_compiler_can_divide_runs_among_devices(axis_type):
    problems = [problem(SHAPE, seed) for seed in range(2)]
    mesh = jax.make_mesh((2,), "d", (axis_type,))
    args = jax.device_put(stacked(problems), NamedSharding(mesh, P("d")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.vmap(automatic)).lower(*args).compile()
    assert "all-gather" not in compiled.as_text()
    assert_matches_float64(at(compiled(*args), 1), *problems[1])


def test_export_holds_only_standard_operations():
    exported = jax.export.export(jax.jit(automatic))(*INPUTS)
    assert "custom_call" not in exported.mlir_module()
    assert_matches_float64(exported.call(*INPUTS), *INPUTS)


def test_other_platforms_get_standard_operations():
    lowered = jax.jit(automatic).trace(*INPUTS).lower(lowering_platforms=("tpu",))
    assert "custom_call" not in lowered.as_text()


def test_forward_mode_and_the_transpose_of_a_gradient():
    @jax.jit
    def derivatives(x, direction):
        function = functools.partial(lstm, LAYERS, lengths=LENGTHS)
        output, pull_back = jax.vjp(function, x)
        [transposed] = jax.linear_transpose(pull_back, output)((direction,))
        return jax.jvp(function, [x], [direction])[1], transposed

    expected = textbook(LAYERS, X.astype(float) + 1e-30j, LENGTHS).imag / 1e-30
    np.testing.assert_allclose(derivatives(X, np.ones_like(X)), [expected] * 2, atol=1e-6)


@pytest.mark.slow
def test_second_derivatives():
    def second(implementation):
        def loss(layers, x):
            return jnp.sin(lstm(layers, x, LENGTHS, implementation=implementation)).sum()

        return jax.jit(jax.jacrev(jax.grad(loss), (0, 1)))(LAYERS, X)

    chex.assert_trees_all_close(second("auto"), second("scan"), atol=1e-5)
