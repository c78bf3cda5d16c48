import jax
import pytest

from kdjax.kernels.native import build, library


@pytest.fixture
def native():
    """For tests of the native kernels, which fail rather than skip if those were not built."""
    if jax.default_backend() != "cpu":
        pytest.skip("needs the CPU as JAX's default device")


@pytest.fixture(params=build.INSTRUCTIONS)
def instructions(request, native, monkeypatch):
    """Makes the native kernels use each set of vector instructions in turn."""
    if request.param not in library.instruction_sets():
        pytest.skip(f"this processor lacks {request.param}")
    monkeypatch.setattr(library, "instruction_sets", lambda: [request.param])
