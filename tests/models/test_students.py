import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from scipy import stats
from scipy.special import expit, softmax

import kdjax
from kdjax.data import read_ucr
from kdjax.models import CNN, LSTM, MLP
from tests.export.test_formats import make_student, raw_rows, run


def from_torch(weights):
    params = {"head": {"kernel": weights["fc.weight"].T, "bias": weights["fc.bias"]}}
    lstm = {name.split(".")[-1]: value for name, value in weights.items()}
    for layer in range(sum(name.startswith("weight_ih") for name in lstm)):
        params[f"forward{layer}"] = {
            "input_kernel": lstm[f"weight_ih_l{layer}"].T,
            "recurrent_kernel": lstm[f"weight_hh_l{layer}"].T,
            "bias": lstm[f"bias_ih_l{layer}"] + lstm[f"bias_hh_l{layer}"],
        }
    return {"params": params}


@pytest.mark.parametrize(("number", "hidden", "layers"), [(1, 10, 1), (2, 4, 2)])
def test_the_lstm_reproduces_the_ska_authors_teachers(data_dir, number, hidden, layers):
    x, _ = read_ucr(data_dir / "ucr/SyntheticControl/SyntheticControl_TEST.tsv")
    variables = from_torch(load_file(data_dir / f"ska-teachers/teacher{number}.safetensors"))
    logits = jax.jit(LSTM(hidden, layers, outputs=4).apply)(variables, x.astype("f4")).logits
    saved = pd.read_csv(data_dir / f"ska-teachers/teacher{number}.csv")
    np.testing.assert_allclose(jax.nn.softmax(logits), saved, atol=1e-5)


def test_the_cnn_and_its_gradient_equal_stock_flax_layers():
    class Stock(nn.Module):
        @nn.compact
        def __call__(self, x):
            for layer in range(2):
                x = nn.Conv(3, (3, 3), padding="VALID", name=f"conv{layer}")(x)
                x = nn.max_pool(nn.relu(x), (2, 2), (2, 2))
            return nn.Dense(2, name="head")(x.reshape(len(x), -1))

    x, model = np.random.default_rng(0).normal(size=(2, 13, 16, 2)).astype("f4"), CNN((3, 3), 2)
    variables = jax.jit(model.init)(jax.random.key(0), x)
    ours = jax.jit(jax.value_and_grad(lambda v: (model.apply(v, x).logits ** 2).sum()))(variables)
    stock = jax.jit(jax.value_and_grad(lambda v: (Stock().apply(v, x) ** 2).sum()))(variables)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), ours, stock)


@pytest.mark.slow
def test_padding_changes_no_prediction():
    rng = np.random.default_rng(0)
    x = [rng.normal(50, 10, (n, 2)) for n in (3, 8, 5, 6)]
    student = make_student(LSTM(3, 2, True), (None, 2))
    np.testing.assert_allclose(
        student.predict_proba(x)[0], student.predict_proba(x[:1])[0], atol=1e-6
    )


@pytest.mark.parametrize("pooling", ["mean", "max"])
@pytest.mark.parametrize("shape", [(None, 2), (5, 2)])
def test_a_pooled_lstm_pools_the_states_of_real_steps_in_onnx_too(pooling, shape, tmp_path):
    student = make_student(LSTM(hidden=3, pooling=pooling), shape)
    rows, inputs = raw_rows(student)
    cell, head = (student.variables["params"][name] for name in ("forward0", "head"))

    def probabilities(row):
        h, c, states = np.zeros(3), np.zeros(3), []
        for step in student.scaling(row).astype(float):
            gates = step @ cell["input_kernel"] + h @ cell["recurrent_kernel"] + cell["bias"]
            i, f, g, o = np.split(gates, 4)
            c = expit(f) * c + expit(i) * np.tanh(g)
            states.append(h := expit(o) * np.tanh(c))
        return softmax(getattr(np, pooling)(states, axis=0) @ head["kernel"] + head["bias"])

    expected = list(map(probabilities, rows))
    np.testing.assert_allclose(student.predict_proba(rows), expected, atol=1e-5)
    student.export(tmp_path / "s", "onnx")
    np.testing.assert_allclose(run(tmp_path / "s", "onnx", rows, inputs)[0], expected, atol=1e-5)


def test_the_mlp_drops_units_only_in_training():
    x, model = np.ones((50, 1), "f4"), MLP(hidden=40, outputs=2, dropout=0.25)
    dense = {"kernel": np.ones((1, 40), "f4"), "bias": np.zeros(40, "f4")}
    head = {"kernel": np.ones((40, 2), "f4"), "bias": np.zeros(2, "f4")}
    variables = {"params": {"dense0": dense, "head": head}}
    features = np.asarray(model.apply(variables, x, train=True, rngs=jax.random.key(0)).features)
    np.testing.assert_allclose(np.unique(features), [0, 4 / 3])
    assert np.mean(features == 0) == pytest.approx(0.25, abs=0.03)
    np.testing.assert_array_equal(model.apply(variables, x).features, 1)


def test_the_mlp_drops_each_unit_independently():
    model, x = MLP(hidden=64, outputs=2, dropout=0.3), np.zeros((64, 1), "f4")
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda array: np.ones(array.shape, "f4"), shapes)

    def mask(step):
        key = jax.random.fold_in(jax.random.key(0), step)
        return model.apply(variables, x, train=True, rngs=key).features == 0

    dropped = np.asarray(jax.jit(jax.vmap(mask))(np.arange(64)))
    assert stats.binomtest(dropped.sum(), dropped.size, 0.3).pvalue > 0.01
    for axis in range(3):  # steps, rows and units
        samples = np.moveaxis(dropped, axis, 0).reshape(64, -1)
        scores = np.corrcoef(samples)[np.triu_indices(64, 1)] * np.sqrt(samples.shape[1])
        assert stats.kstest(scores, "norm").pvalue > 0.01


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "mlp", "dropout": 1}, "dropout must be"),
        ({"model": "mlp", "dropout": 0.1, "layers": 0}, "has none"),
        ({"model": "lstm", "pooling": "sum"}, "last, mean or max"),
    ],
)
def test_a_bad_dropout_or_pooling_is_refused(blobs, settings, message):
    with pytest.raises(kdjax.InputError, match=message):
        kdjax.fit(*blobs, **settings)


class Own(nn.Module):
    outputs: int = 1

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(16)(x) + 3)
        return nn.Dense(self.outputs)(nn.Dropout(0.1, deterministic=not train)(nn.relu(x)))


@pytest.mark.slow
def test_the_users_own_module_trains_saves_and_keeps_its_own_variables(blobs, tmp_path):
    x, y = blobs
    student = kdjax.fit(x, y, model=Own(), method="supervised", steps=80, learning_rate=0.03)
    assert np.mean(student.predict(x) == y) > 0.95
    assert student.variables["batch_stats"]["BatchNorm_0"]["mean"].mean() > 2
    plain = jax.nn.softmax(Own(4).apply(student.variables, student.scaling(x)))
    np.testing.assert_allclose(student.predict_proba(x), plain, atol=1e-5)

    student.save(tmp_path)
    np.testing.assert_array_equal(kdjax.load(tmp_path, Own()).predict(x), student.predict(x))
    with pytest.raises(kdjax.InputError, match="your own module, Own"):
        kdjax.load(tmp_path)


def test_a_module_with_the_wrong_number_of_logits(blobs):
    with pytest.raises(kdjax.InputError, match="4 are needed"):
        kdjax.fit(*blobs, model=nn.Dense(3), method="supervised")
