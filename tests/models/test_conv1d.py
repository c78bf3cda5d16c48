import functools

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

import kdjax
from kdjax.models import Conv1D
from kdjax.models.conv1d import _BatchNorm
from tests.export.test_formats import FORMATS, make_student, raw_rows, run

MODEL = Conv1D(hidden=4, layers=2, stride=2, outputs=3)
LENGTHS = np.array([13, 1, 6, 9], np.int32)


def random_variables(model, channels):
    rng, x = np.random.default_rng(0), np.zeros((1, 1, channels), "f4")
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda a: rng.uniform(-1, 1, a.shape).astype("f4"), shapes)
    return variables | {"batch_stats": jax.tree.map(np.abs, variables["batch_stats"])}


def padded(channels, steps, filler):
    x = np.random.default_rng(1).normal(size=(len(LENGTHS), LENGTHS.max(), channels))
    x = np.pad(x, [(0, 0), (0, steps - x.shape[1]), (0, 0)])
    return np.where(np.arange(steps)[:, None] < LENGTHS[:, None, None], x, filler).astype("f4")


def textbook(variables, rows, train):
    """`MODEL`'s logits in float64, on a list of rows that were never padded."""
    params, statistics = variables["params"], variables["batch_stats"]

    def grouped(row):
        return np.pad(row, [(0, len(row) % 2), (0, 0)]).reshape(-1, 2, row.shape[1])

    def normalise(rows, name):
        mean, variance = statistics[name]["mean"], statistics[name]["var"]
        if train:
            mean, variance = np.concatenate(rows).mean(0), np.concatenate(rows).var(0)
        own = params.get(name, {"scale": 1, "bias": 0})
        return [
            (row - mean) / np.sqrt(variance + 1e-4) * own["scale"] + own["bias"] for row in rows
        ]

    def layer(rows, number):
        kernel = params[f"kernel{number}"]
        wide = [np.pad(row, [(len(kernel) // 2,) * 2, (0, 0)]) for row in rows]
        windows = [np.lib.stride_tricks.sliding_window_view(row, len(kernel), 0) for row in wide]
        rows = [np.einsum("tck,kco->to", window, kernel) for window in windows]
        return [row.clip(0) for row in normalise(rows, f"norm{number}")]

    rows = [grouped(row.astype(float)).reshape(-1, 2 * row.shape[1]) for row in rows]
    if "bottleneck" in params:
        rows = [row @ params["bottleneck"]["kernel"] for row in rows]
    rows = [np.hstack([r, np.arcsinh(100 * np.diff(r, axis=0, prepend=r[:1]))]) for r in rows]
    rows, features = layer(normalise(rows, "input_norm"), 0), []
    for number in (1, 2):
        rows = [grouped(row).mean(1) for row in rows]
        found = layer(rows, number)
        features.append([row.mean(0) for row in found])
        rows = list(map(np.add, rows, found))
    return np.hstack(features) @ params["head"]["kernel"] + params["head"]["bias"]


@pytest.mark.parametrize(("channels", "train"), [(1, True), (9, False)])
def test_a_padded_batch_equals_numpy_on_the_rows_themselves(channels, train):
    variables, x = random_variables(MODEL, channels), padded(channels, 19, np.nan)
    apply = functools.partial(MODEL.apply, train=train, mutable="batch_stats")
    rows = [row[:length] for row, length in zip(x, LENGTHS, strict=True)]
    logits = jax.jit(apply)(variables, x, LENGTHS)[0].logits
    np.testing.assert_allclose(logits, textbook(variables, rows, train), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_neither_padding_nor_the_implementation_changes_a_gradient_or_a_statistic():
    variables = random_variables(MODEL, 2)

    def step(model, x):
        def loss(params):
            outputs, statistics = model.apply(
                variables | {"params": params}, x, LENGTHS, train=True, mutable="batch_stats"
            )
            return (outputs.logits**2).mean(), statistics

        return jax.jit(jax.grad(loss, has_aux=True))(variables["params"])

    chex.assert_trees_all_close(
        step(MODEL, padded(2, 40, np.nan)),
        step(MODEL.portable(), padded(2, 13, 1e6)),
        rtol=1e-3,
        atol=1e-4,
    )


def test_the_normalisation_keeps_the_statistics_of_flaxs():
    x, live = padded(2, 13, 5.0), np.arange(13)[None, :, None] < LENGTHS[:, None, None]
    flaxs = nn.BatchNorm(use_running_average=False, momentum=0.9)

    @jax.jit
    def statistics(x):
        variables = flaxs.init(jax.random.key(0), x)
        _, ours = _BatchNorm().apply(variables, x, live, True, mutable="batch_stats")
        return ours, flaxs.apply(variables, x, mask=live, mutable="batch_stats")[1]

    chex.assert_trees_all_close(*statistics(x), atol=1e-6)


@pytest.mark.parametrize(("channels", "classes"), [(1, 50), (12, 20), (76, 8)])
def test_the_default_has_at_most_20_000_weights(channels, classes):
    params = random_variables(Conv1D(outputs=classes), channels)["params"]
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) <= 20_000


CASES = {
    "ragged with gaps": (Conv1D(hidden=3, layers=2, stride=3), (None, 6), "interpolate"),
    "one axis": (Conv1D(hidden=3, layers=1), (11,)),
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "case", ["ragged with gaps", pytest.param("one axis", marks=pytest.mark.slow)]
)
def test_exports(case, format, tmp_path):
    student = make_student(*CASES[case])
    student.export(tmp_path / "student", format)
    rows, inputs = raw_rows(student)
    probs, _ = run(tmp_path / "student", format, rows, inputs)
    np.testing.assert_allclose(probs, student.predict_proba(rows), atol=1e-5)
    assert np.ptp(probs, axis=0).max() > 1e-3, "the rows must matter"


@pytest.mark.slow
def test_a_sweep_learns_ragged_series_as_lone_runs_do(tmp_path):
    rng, y = np.random.default_rng(0), np.arange(48) % 2
    x = [np.sin(np.arange(rng.integers(20, 40)) * (0.3 + label) + rng.random() * 6) for label in y]
    options = {"model": "conv1d", "method": "supervised", "hidden": 8, "layers": 1, "steps": 60}
    swept = kdjax.sweep(x[:32], y[:32], seeds=2, devices=1, **options).student(1)
    kdjax.fit(x[:32], y[:32], seed=1, **options).save(tmp_path)
    assert (swept.predict(x[32:]) == y[32:]).all()
    np.testing.assert_allclose(
        swept.predict_proba(x[32:]), kdjax.load(tmp_path).predict_proba(x[32:]), atol=1e-2
    )


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((4, 5, 5, 1), {}, "conv1d takes rows of shape"),
        ((4, 9), {"stride": 0}, "stride must be a whole number"),
        ((4, 9), {"implementation": "scan"}, "auto, native, products or xla"),
    ],
)
def test_bad_requests(shape, settings, message):
    with pytest.raises(kdjax.InputError, match=message):
        kdjax.fit(np.ones(shape), [0, 1, 0, 1], model="conv1d", **settings)
