import jax
import pytest

from kdjax.kernels.native import build, library


@pytest.fixture
def native():
    """For tests of the native kernels. A library that is there but does not load fails them."""
    if jax.default_backend() != "cpu":
        pytest.skip("needs the CPU as JAX's default device")
    if not (build.FOLDER / build.library_name()).exists():
        pytest.skip("needs the native library: python -m kdjax.kernels.native")


@pytest.fixture(params=build.INSTRUCTIONS)
def instructions(request, native, monkeypatch):
    """Makes the native kernels use each set of vector instructions in turn."""
    if request.param not in library.instruction_sets():
        pytest.skip(f"this processor lacks {request.param}")
    monkeypatch.setattr(library, "instruction_sets", lambda: [request.param])
