"""Which cards get the fused kernel, and its check on first use. A CPU stands in for the card."""

import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from kdjax.kernels import Cell, fused, gpu, lstm, scan

LAYERS = [(Cell(np.ones((1, 4), "f4"), np.ones((1, 4), "f4"), np.zeros(4, "f4")),)]
X = np.ones((2, 1, 1), "f4")


@pytest.fixture(autouse=True)
def _unchecked():
    gpu._self_check.cache_clear()
    yield
    gpu._self_check.cache_clear()


@pytest.fixture
def supported(monkeypatch):
    monkeypatch.setattr(gpu, "_is_supported", lambda device: True)


def plug_in(monkeypatch, platform, capability, error=0.0):
    card = mock.Mock(platform="gpu", compute_capability=capability, device_kind="a card")
    card.client.platform_version = f"PJRT C API\n{platform} 12090"
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    monkeypatch.setattr(gpu, "_error_against_scan", lambda device: error)


@pytest.mark.parametrize(
    ("platform", "capability", "release", "offered"),
    [
        ("cuda", "7.5", (0, 12, 1), False),
        ("cuda", "8.0", (0, 10, 2), False),
        ("cuda", "8.0", (0, 11, 2), True),
        ("cuda", "9.0", (0, 10, 2), True),
        ("cuda", "12.0", (0, 12, 1), True),
        ("rocm", "gfx942", (0, 12, 1), False),
    ],
)
def test_which_cards_get_the_kernel(monkeypatch, platform, capability, release, offered):
    plug_in(monkeypatch, platform, capability)
    monkeypatch.setattr(jax, "__version_info__", release)
    assert gpu.runs_kernel() == offered
    obstacle = gpu.obstacle(LAYERS, X)
    assert obstacle is None if offered else "compute capability" in obstacle


def test_asking_by_name_for_a_kernel_that_failed_is_an_error(monkeypatch):
    plug_in(monkeypatch, "cuda", "9.0", error=0.5)
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="differs from the scan"):
        lstm(LAYERS, X, implementation="fused")


@pytest.mark.slow
def test_the_kernel_passes_when_first_used_inside_traces(supported):
    passed = []

    def run(x):
        passed.append(gpu.runs_kernel())
        return x.sum()

    mesh = Mesh(jax.devices()[:1], "d")
    runs = jax.shard_map(jax.vmap(jax.grad(run)), mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    with warnings.catch_warnings(action="error", category=UserWarning):
        jax.jit(runs).trace(X)
    assert passed == [True]


def wrong_values(*args):
    return scan.layer(*args) + 1e-3


def wrong_gradients(*args):
    states = scan.layer(*args)
    return states + 0.01 * (states - jax.lax.stop_gradient(states))


def one_nan(*args):
    return scan.layer(*args).at[-1, -1, -1].set(jnp.nan)


def no_compilation(*args):
    raise jax.errors.JaxRuntimeError("ptxas exited")


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (no_compilation, "failed to compile.*ptxas exited"),
        (wrong_gradients, "differs from the scan by 0.01"),
        pytest.param(wrong_values, "differs from the scan by 0.001", marks=pytest.mark.slow),
        pytest.param(one_nan, "differs from the scan by nan", marks=pytest.mark.slow),
    ],
)
def test_a_faulty_kernel_warns_once_and_is_not_used(supported, monkeypatch, kernel, message):
    spy = mock.Mock(side_effect=kernel)
    monkeypatch.setattr(fused, "layer", spy)
    with pytest.warns(UserWarning, match=message) as caught:
        outputs = [jax.jit(lambda x: lstm(LAYERS, x))(X) for _ in range(2)]
    assert len(caught) == spy.call_count == 1
    gate = 1 / (1 + np.exp(-1))
    np.testing.assert_allclose(outputs, gate * np.tanh(gate * np.tanh(1)), rtol=1e-6)
