"""On four devices, the losses give one device's numbers, and gather nothing large."""

import functools
import math
import re

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy.special import log_softmax

from kdjax import losses

BATCH, CLASSES = (4, 24), 4 * 37
RNG = np.random.default_rng(0)
LAYERS = [
    RNG.standard_normal(shape, "f4")
    for shape in [(*BATCH, 3), (3, CLASSES), (*BATCH, 5), (5, CLASSES)]
]
WHERE = RNG.random(BATCH) < 0.8
TARGETS = [
    RNG.integers(CLASSES - 2, size=BATCH),
    RNG.integers(-1, CLASSES - 2, size=(*BATCH, 2)),
    np.log(RNG.uniform(0, 0.4, (*BATCH, 2)), dtype="f4"),
]
MOVED = r"= (.*?) (?:all-gather|all-to-all|collective-permute)(?:-start)?\("
#: The mesh axes that divide the batch, the sequence and the vocabulary.
LAYOUTS = {
    "both": ("x", None, "y"),
    "batch": (("x", "y"), None, None),
    "sequence": (None, ("x", "y"), None),
    "vocabulary": (None, None, ("x", "y")),
}


def slow_but(fast, names):
    return [pytest.param(n, marks=[] if n == fast else [pytest.mark.slow]) for n in names]


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2, devices=jax.devices("cpu")[:4])


def specs(layout):
    *tokens, vocabulary = LAYOUTS[layout]
    return [P(*tokens), P(None, vocabulary)] * 2, P(*tokens)


def put(arrays, mesh, specs):
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)]


def linear(layers, temperature, where, **options):
    return losses.linear_kl_loss(
        *layers, temperature=temperature, where=where, chunk_size=4, **options
    )


def others(layers, temperature, where, targets, **options):
    """The mean, given to each token so that shards of them add up, and the top k."""
    options |= {"where": where, "chunk_size": 4, "soft_cap": 3.0, "classes": CLASSES - 2}
    labels, *top = targets
    mean = losses.mean_linear_kl_loss(
        *layers, temperature=temperature, labels=labels, label_weight=0.5, beta=0.3, **options
    )
    return where * mean + losses.linear_top_k_kl_loss(*layers[:2], *top, **options)


def value_and_gradients(loss):
    return jax.jit(jax.value_and_grad(lambda *args: loss(*args).sum(), (0, 1)))


@pytest.fixture(scope="module")
def expected():
    def plain(layers, t, where):
        log_q, log_p = (jax.nn.log_softmax(h @ w / t) for h, w in (layers[:2], layers[2:]))
        return where * t**2 * (jax.numpy.exp(log_p) * (log_p - log_q)).sum(-1)

    return jax.device_get(value_and_gradients(plain)(LAYERS, 2.0, WHERE))


@pytest.fixture(scope="module")
def expected_of_others():
    return jax.device_get(value_and_gradients(others)(LAYERS, 2.0, WHERE, TARGETS))


def shapes_in(text):
    return {tuple(map(int, s.split(","))) for s in re.findall(r"f32\[([\d,]+)\]", text)}


def check(program, args, expected, layout):
    chex.assert_trees_all_close(jax.device_get(program(*args)), expected, rtol=1e-4, atol=1e-4)
    text = program.as_text()
    assert "all-reduce" in text
    # At most a number a token moves, apart from what is summed.
    assert all(math.prod(s) <= WHERE.size for s in shapes_in(" ".join(re.findall(MOVED, text))))
    shapes = shapes_in(text)
    # A quarter of one device's share of the logits, or a kernel.
    largest = max(math.prod(BATCH) * CLASSES // 16, 5 * CLASSES)
    assert max(map(math.prod, shapes)) <= largest
    if LAYOUTS[layout][-1]:
        assert not any(CLASSES in shape for shape in shapes)


@pytest.mark.parametrize("layout", slow_but("both", LAYOUTS))
def test_linear_kl_under_jit(layout, expected):
    # Explicit axes become automatic inside the loss, so the two kinds share the layouts out.
    kind = AxisType.Explicit if layout in ("both", "sequence") else AxisType.Auto
    mesh, (of_layers, of_rows) = mesh_of(kind), specs(layout)
    args = put(LAYERS, mesh, of_layers), 2.0, *put([WHERE], mesh, [of_rows])
    with jax.set_mesh(mesh):
        check(value_and_gradients(linear).lower(*args).compile(), args, expected, layout)


@pytest.mark.slow
def test_linear_kl_on_explicit_axes_needs_neither_jit_nor_a_current_mesh(expected):
    layers = put(LAYERS, mesh_of(AxisType.Explicit), specs("both")[0])
    rows = linear(layers, 2.0, None)
    assert jax.typeof(rows).sharding.spec == P("x", None)
    np.testing.assert_allclose(np.sum(np.asarray(rows) * WHERE), expected[0], rtol=1e-5)


@pytest.mark.parametrize("layout", slow_but("both", ["both", "batch", "vocabulary"]))
def test_linear_kl_under_shard_map(layout, expected):
    mesh, (of_layers, of_rows) = mesh_of(AxisType.Auto), specs(layout)
    mapped = jax.shard_map(
        functools.partial(linear, axis_name=LAYOUTS[layout][-1]),
        mesh=mesh,
        in_specs=(of_layers, P(), of_rows),
        out_specs=of_rows,
        check_vma=layout != "vocabulary",
    )
    args = put(LAYERS, mesh, of_layers), 2.0, *put([WHERE], mesh, [of_rows])
    program = value_and_gradients(mapped).lower(*args).compile()
    check(program, args, expected, layout)
    if layout == "batch":
        assert not re.search(r"all-reduce\(.*while/body", program.as_text())


@pytest.mark.slow
@pytest.mark.parametrize("how", ["jit", "vma", "no vma"])
def test_the_mean_and_the_top_k(how, expected_of_others):
    kind = AxisType.Explicit if how == "jit" else AxisType.Auto
    mesh, (of_layers, of_rows) = mesh_of(kind), specs("both")
    where, *targets = put([WHERE, *TARGETS], mesh, [of_rows] * 4)
    args, loss = (put(LAYERS, mesh, of_layers), 2.0, where, targets), others
    if "vma" in how:
        loss = jax.shard_map(
            functools.partial(others, axis_name="y"),
            mesh=mesh,
            in_specs=(of_layers, P(), of_rows, of_rows),
            out_specs=of_rows,
            check_vma=how == "vma",
        )
    with jax.set_mesh(mesh):
        check(value_and_gradients(loss).lower(*args).compile(), args, expected_of_others, "both")


@pytest.mark.slow
def test_a_teacher_with_more_padding_moves_only_the_edges_of_the_shards(expected):
    mesh, (of_layers, of_rows) = mesh_of(AxisType.Explicit), specs("both")
    layers = [*LAYERS[:3], np.pad(LAYERS[3], [(0, 0), (0, 4)], constant_values=9)]
    args = put(layers, mesh, of_layers), 2.0, *put([WHERE], mesh, [of_rows])
    with jax.set_mesh(mesh):
        program = value_and_gradients(linear).lower(*args).compile()
    value, ((*gradients, padded), slope) = jax.device_get(program(*args))
    got = value, ([*gradients, padded[:, :CLASSES]], slope)
    chex.assert_trees_all_close(got, expected, rtol=1e-4, atol=1e-4)
    assert not padded[:, CLASSES:].any()
    moved = shapes_in(" ".join(re.findall(MOVED, program.as_text())))
    assert all(math.prod(shape) <= WHERE.size for shape in moved)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_sampling_draws_the_same_classes_and_gathers_no_logits(kind):
    logits, mesh = LAYERS[2] @ LAYERS[3], mesh_of(kind)
    sample = jax.jit(lambda logits: losses.sample_targets(jax.random.key(0), logits, 3))
    sharded = put([logits], mesh, [P("x", None, "y")])
    with jax.set_mesh(mesh):
        program = sample.lower(*sharded).compile()
    chex.assert_trees_all_equal(jax.device_get(program(*sharded)), jax.device_get(sample(logits)))
    assert max(map(math.prod, shapes_in(program.as_text()))) < logits.size / 2


@pytest.mark.slow
def test_linear_kl_under_pmap(expected):
    @functools.partial(jax.pmap, axis_name="x", in_axes=([0, None, 0, None], 0))
    def by_tokens(layers, where):
        value, (grads, _) = value_and_gradients(linear)(layers, 2.0, where)
        return jax.lax.psum((value, grads[1]), "x")

    @functools.partial(jax.pmap, axis_name="x", in_axes=([None, 1, None, 1],))
    def by_vocabulary(layers):
        loss = functools.partial(linear, axis_name="x")
        value, (grads, _) = value_and_gradients(loss)(layers, 2.0, WHERE)
        # Each device differentiates its own copy of the loss, so the copies are counted.
        return value, jax.lax.all_gather(grads[1] / 4, "x", axis=1, tiled=True)

    divided = [x.reshape(len(x), 4, -1) if x.ndim == 2 else x for x in LAYERS]
    for value, gradient in jax.device_get([by_tokens(LAYERS, WHERE), by_vocabulary(divided)]):
        np.testing.assert_allclose(value, expected[0], rtol=1e-5)
        np.testing.assert_allclose(gradient[0], expected[1][0][1], rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_the_losses_on_logits_under_jit():
    z, v = LAYERS[0] @ LAYERS[1], LAYERS[2] @ LAYERS[3]
    ids = np.argsort(v)[..., -3:]
    arrays = z, v, ids, np.take_along_axis(log_softmax(v, -1), ids, -1), WHERE

    def loss(z, v, ids, log_probs, where):
        return (
            losses.logit_kl_loss(z, v, where=where)
            + losses.js_loss(z, v, where=where)
            + losses.top_k_kl_loss(z, ids, log_probs, where=where)
        )

    step = value_and_gradients(loss)
    whole = step(*arrays)
    for mesh in map(mesh_of, [AxisType.Auto, AxisType.Explicit]):
        args = put(arrays, mesh, [P("x", None, "y")] * 2 + [P("x")] * 3)
        with jax.set_mesh(mesh):
            program = step.lower(*args).compile()
            got = jax.device_get(program(*args))
        chex.assert_trees_all_close(got, whole, rtol=1e-4, atol=1e-5)
        assert not re.search(rf"f32\[[\d,]*\b{CLASSES}\]", program.as_text())
