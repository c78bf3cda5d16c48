import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import kdjax
from kdjax.data import read_ucr
from kdjax.models import CNN, LSTM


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


def test_padding_changes_no_prediction():
    rng = np.random.default_rng(0)
    x = [rng.normal(size=(n, 2)) for n in (3, 8, 5, 6)]
    student = kdjax.fit(x, [0, 1, 0, 1], model=LSTM(3, 2, True), method="supervised", steps=3)
    np.testing.assert_allclose(
        student.predict_proba(x)[0], student.predict_proba(x[:1])[0], atol=1e-6
    )


class Own(nn.Module):
    outputs: int = 1

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(16)(x) + 3)
        return nn.Dense(self.outputs)(nn.Dropout(0.1, deterministic=not train)(nn.relu(x)))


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
