"""Both implementations against float64. Without a GPU, the kernel runs in interpret mode."""

import functools
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from kdjax.kernels import Cell, fused, gpu, lstm, warp

ON_GPU = jax.default_backend() == "gpu"

# On a CPU, nearly all of these tests' time is compilation.
jit = functools.partial(
    jax.jit, compiler_options={} if ON_GPU else {"xla_backend_optimization_level": 0}
)
both = pytest.mark.parametrize("implementation", ["scan", "fused"])
every = pytest.mark.parametrize(
    "implementation", ["scan", "fused", "auto"] if ON_GPU else ["scan", "fused"]
)


class Shape(NamedTuple):
    batch: int
    steps: int
    features: int
    hidden: int
    layers: int = 1
    directions: int = 1
    masked: bool = False


# The kernel unrolls nothing at five steps, which makes it several times quicker to compile.
TINY = Shape(4, 5, 1, 1, masked=True)
SMALL = {
    "one of everything": Shape(1, 1, 1, 1),
    "padded units and two blocks": Shape(35, 5, 1, 3),
}
MEDIUM = {
    "unrolled": Shape(3, 6, 1, 1, directions=2),
    "a length that unrolling does not divide": Shape(3, 7, 1, 1, directions=2),
    "stacked bidirectional masked": Shape(5, 5, 3, 2, layers=2, directions=2, masked=True),
    "wide input": Shape(3, 5, 37, 2, directions=2, masked=True),
}
# Interpreting these takes minutes of compilation.
LARGE = {
    "long": Shape(32, 561, 1, 8, layers=2),
    "deep": Shape(16, 24, 1, 8, layers=3),
    "icu": Shape(8, 48, 76, 16, directions=2, masked=True),
    "odd": Shape(37, 13, 3, 7, layers=2, directions=2, masked=True),
    "half a warp": Shape(9, 11, 5, 12, layers=2),
    "prime length": Shape(5, 53, 16, 8, directions=2),
    "a whole warp": Shape(3, 9, 2, 32, layers=2, masked=True),
}


def problem(shape, seed=0):
    rng = np.random.default_rng(seed)

    def normal(*size, scale=1.0):
        return (scale * rng.normal(size=size)).astype(np.float32)

    def cell(features):
        gates = 4 * shape.hidden
        kernels = (normal(n, gates, scale=n**-0.5) for n in (features, shape.hidden))
        return Cell(*kernels, normal(gates, scale=0.5))

    widths = [shape.features] + [shape.hidden * shape.directions] * (shape.layers - 1)
    layers = [[cell(width) for _ in range(shape.directions)] for width in widths]
    x, lengths = normal(*shape[:3]), None
    if shape.masked:
        lengths = rng.integers(1, shape.steps, shape.batch, dtype=np.int32)
        lengths[:2] = shape.steps, 0
        x[np.arange(shape.steps) >= lengths[:, None]] = np.nan
    return layers, x, lengths


def textbook(layers, x, lengths):
    """NumPy, a row at a time, with the padding cut off."""

    def sweep(cell, sequence):
        h = c = np.zeros(len(cell.recurrent_kernel))
        states = []
        for x_t in sequence:
            z = x_t @ cell.input_kernel + h @ cell.recurrent_kernel + cell.bias
            (i, f, _, o), g = 1 / (1 + np.exp(-z.reshape(4, -1))), np.tanh(z.reshape(4, -1)[2])
            c = f * c + i * g
            h = o * np.tanh(c)
            states.append(h)
        return np.reshape(states, (len(sequence), len(h))), h

    def final_state(sequence):
        for cells in layers:
            orders = [slice(None), slice(None, None, -1)][: len(cells)]
            runs = [(sweep(cell, sequence[o]), o) for cell, o in zip(cells, orders, strict=True)]
            sequence = np.concatenate([states[order] for (states, _), order in runs], axis=1)
        return np.concatenate([h for (_, h), _ in runs])

    lengths = [x.shape[1]] * len(x) if lengths is None else lengths
    return np.stack([final_state(row[:n]) for row, n in zip(x, lengths, strict=True)])


def evaluate(implementation, layers, x, lengths):
    """The output, and the gradients of `sum(sin(output))` for the weights and for `x`."""

    def loss(layers, x):
        output = lstm(layers, x, lengths, implementation=implementation)
        return jnp.sin(output).sum(), output

    gradients, output = jax.grad(loss, (0, 1), has_aux=True)(layers, x)
    return output, *gradients


def assert_matches_float64(result, layers, x, lengths):
    output, *gradients = result
    leaves, structure = jax.tree.flatten((layers, x))
    leaves = [leaf.astype(np.float64) for leaf in leaves]
    np.testing.assert_allclose(output, textbook(*structure.unflatten(leaves), lengths), atol=3e-6)

    # A complex step gives each array's derivative along a random direction, to float64's rounding.
    rng = np.random.default_rng(1)
    for index, gradient in enumerate(jax.tree.leaves(gradients)):
        direction = rng.normal(size=gradient.shape)
        moved = [*leaves[:index], leaves[index] + 1e-30j * direction, *leaves[index + 1 :]]
        expected = np.sin(textbook(*structure.unflatten(moved), lengths)).sum().imag / 1e-30
        actual = np.vdot(gradient, direction)
        assert abs(actual - expected) <= 2e-5 * np.linalg.norm(gradient) + 1e-9


def check(implementation, layers, x, lengths):
    result = jit(functools.partial(evaluate, implementation))(layers, x, lengths)
    assert_matches_float64(result, layers, x, lengths)


@every
@pytest.mark.parametrize(
    "name",
    [
        *SMALL,
        *(pytest.param(name, marks=pytest.mark.slow) for name in MEDIUM),
        *(LARGE if ON_GPU else ()),
    ],
)
def test_values_and_gradients(implementation, name):
    check(implementation, *problem((SMALL | MEDIUM | LARGE)[name]))


def test_weight_gradients_that_do_not_fit_in_registers(monkeypatch):
    """The path of 17 to 32 units, at a size that is quick to interpret."""
    monkeypatch.setattr(fused, "_CAPACITY", 1)
    check("fused", *problem(Shape(6, 5, 2, 2, directions=2, masked=True)))


@pytest.mark.slow
def test_nested_maps_over_weights_and_over_rows():
    problems = [problem(TINY, seed) for seed in range(3)]
    layers, x, lengths = jax.tree.map(lambda *leaves: np.stack(leaves), *problems)
    over_rows = jax.vmap(functools.partial(lstm, implementation="fused"), (None, 0, 0))
    actual = jit(jax.vmap(over_rows, (0, None, None)))(layers, x[:2], lengths[:2])
    expected = [[textbook(run[0], *rows[1:]) for rows in problems[:2]] for run in problems]
    np.testing.assert_allclose(actual, expected, atol=3e-6)


def test_more_units_than_the_kernel_holds():
    layers, x, lengths = problem(Shape(2, 3, 2, 33))
    check("auto", layers, x, lengths)
    with pytest.raises(ValueError, match="at most 32 hidden units"):
        lstm(layers, x, implementation="fused")


@both
def test_saturated_gates_without_differentiation(implementation):
    layers, x, _ = problem(Shape(4, 5, 1, 1))
    x *= 1e4
    with np.errstate(over="ignore"):
        expected = textbook(layers, x.astype(np.float64), None)
    actual = jit(functools.partial(lstm, implementation=implementation))(layers, x)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


# Interpreted, the kernel runs under `shard_map` without its checks, which is what `pmap` is.
@pytest.mark.parametrize(
    ("implementation", "transform"),
    [
        ("scan", "shard_map"),
        ("fused", "shard_map"),
        pytest.param("scan", "pmap", marks=pytest.mark.slow),
        *([("auto", "shard_map"), ("auto", "pmap"), ("fused", "pmap")] if ON_GPU else ()),
    ],
)
def test_runs_with_their_own_weights_and_rows(implementation, transform):
    devices = jax.devices()[:2]
    problems = [problem(TINY, seed) for seed in range(2 * len(devices))]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *problems)
    runs = jax.vmap(functools.partial(evaluate, implementation))
    if transform == "pmap":
        results = jax.pmap(runs)(*jax.tree.map(lambda a: a.reshape(-1, 2, *a.shape[1:]), stacked))
        results = jax.tree.map(lambda a: np.concatenate(np.asarray(a)), results)
    else:
        mesh, check_vma = Mesh(devices, "d"), ON_GPU or implementation == "scan"
        sharded = jax.shard_map(
            runs, mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=check_vma
        )
        results = jax.device_get(jit(sharded)(*stacked))
    for run, inputs in enumerate(problems):
        assert_matches_float64(jax.tree.map(lambda a, run=run: a[run], results), *inputs)


@every
def test_replicated_weights_and_sharded_rows(implementation):
    inputs = problem(TINY)
    sharded = jax.shard_map(
        functools.partial(evaluate, implementation),
        mesh=Mesh(jax.devices()[:2], "d"),
        in_specs=(P(), P("d"), P("d")),
        out_specs=(P("d"), P(), P("d")),
    )
    if implementation == "fused" and not ON_GPU:
        # Pallas's interpreter cannot run under check_vma, but tracing checks the out_specs.
        assert jax.eval_shape(sharded, *inputs)[0].shape == (TINY.batch, TINY.hidden)
    else:
        assert_matches_float64(jax.device_get(jit(sharded)(*inputs)), *inputs)


def test_the_kernel_writes_no_input_gradient_unless_asked(monkeypatch):
    layers, x, _ = problem(Shape(2, 1, 1, 1))
    launch, outputs = warp.launch, []
    monkeypatch.setattr(warp, "launch", lambda *args: outputs.append(args[-1]) or launch(*args))
    for argnums, wanted in [(0, False), ((0, 1), True)]:
        gradient = jax.grad(lambda *a: lstm(*a, implementation="fused").sum(), argnums)
        jax.eval_shape(gradient, layers, x)
        _, dx_shape = outputs[-1]
        assert (dx_shape is not None) == wanted


def test_auto_chooses_by_the_platform_compiled_for(monkeypatch):
    """Without a GPU, this is also the check that the kernel still lowers through Mosaic."""
    monkeypatch.setattr(gpu, "runs_kernel", lambda: True)
    monkeypatch.setattr(warp, "_interpreted", lambda: False)
    runs = jax.vmap(functools.partial(evaluate, "auto"))
    sharded = jax.shard_map(
        runs, mesh=Mesh(jax.devices()[:1], "d"), in_specs=P("d"), out_specs=P("d")
    )
    # No other test has this shape, so no cached trace is shared with the interpreter.
    inputs = jax.tree.map(lambda a: np.stack([a, a]), problem(Shape(7, 5, 1, 2, masked=True)))
    traced = jax.jit(sharded).trace(*inputs)
    for platform in ("cpu", "tpu", "cuda"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("@mosaic_gpu" in text) == (platform == "cuda")
        assert ("stablehlo.tanh" in text) == (platform != "cuda")


def test_the_grid_has_one_axis_so_that_cuda_takes_any_number_of_runs(monkeypatch):
    monkeypatch.setattr(warp, "_interpreted", lambda: False)
    kernel, grids = warp.plgpu.kernel, []

    def recording(body, **options):
        grids.append(options["grid"])
        return kernel(body, **options)

    monkeypatch.setattr(warp.plgpu, "kernel", recording)
    one_run = problem(Shape(130, 1, 1, 1, directions=2))
    runs = jax.tree.map(lambda a: jax.ShapeDtypeStruct((70_000, *a.shape), a.dtype), one_run)
    jax.eval_shape(jax.vmap(functools.partial(evaluate, "fused")), *runs)
    assert {len(grid) for grid in grids} == {1}
    assert max(grids) == (70_000 * 2 * 2,)  # runs, blocks of rows and directions


@pytest.mark.skipif(not (ON_GPU and gpu._is_supported(jax.devices()[0])), reason="needs a GPU")
def test_auto_is_the_kernel_on_a_gpu():
    assert "mosaic_gpu" in jit(lstm).lower(*problem(TINY)).as_text()


def test_auto_falls_back_where_mosaic_cannot_be_imported(monkeypatch):
    monkeypatch.setattr(gpu, "runs_kernel", lambda: True)
    monkeypatch.setitem(sys.modules, "kdjax.kernels.warp", None)
    inputs = problem(TINY)
    np.testing.assert_allclose(jit(lambda: lstm(*inputs))(), textbook(*inputs), atol=1e-6)
    with pytest.raises(ValueError, match="Mosaic"):
        lstm(*inputs, implementation="fused")


def test_export_with_any_batch_size_and_length():
    layers, x, lengths = problem(Shape(3, 4, 2, 2, directions=2, masked=True))
    batch, steps = jax.export.symbolic_shape("batch, steps")
    specs = (
        jax.ShapeDtypeStruct((batch, steps, 2), x.dtype),
        jax.ShapeDtypeStruct((batch,), "int32"),
    )
    exported = jax.export.export(jax.jit(functools.partial(lstm, layers)))(*specs)
    np.testing.assert_allclose(exported.call(x, lengths), textbook(layers, x, lengths), atol=1e-6)


def test_float64_runs_in_the_scan():
    layers, x, lengths = problem(TINY)
    x = x.astype(np.float64)
    with jax.enable_x64():
        actual = jit(lstm)(layers, x, lengths)
        with pytest.raises(ValueError, match="float32"):
            lstm(layers, x, implementation="fused")
    np.testing.assert_allclose(actual, textbook(layers, x, lengths), rtol=1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"implementation": "cudnn"}, "not 'cudnn'"),
        ({"x": np.zeros((4, 3))}, "x must be"),
        ({"x": np.zeros((4, 0, 1))}, "x must be"),
        ({"x": np.zeros((4, 3, 2))}, "layer 0 needs shapes"),
        ({"lengths": np.ones(3, int)}, "lengths must have shape"),
        ({"layers": []}, "at least one layer"),
    ],
)
def test_bad_arguments(change, message):
    arguments = dict(zip(("layers", "x", "lengths"), problem(TINY), strict=True))
    with pytest.raises(ValueError, match=message):
        lstm(**arguments | change)
