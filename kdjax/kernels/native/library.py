"""Loads the native library, and says whether it can serve."""

import ctypes
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from kdjax.errors import warn
from kdjax.kernels.native import build

#: Kernels take hidden units and output channels in multiples of this.
PADDING = 8


def chosen() -> bool:
    """Whether "auto" means the native kernels. If they are missing from a CPU, it warns once."""
    if jax.default_backend() != "cpu":
        return False
    if isinstance(library := _load(), str):
        _warn_once(library)
        return False
    return True


def obstacle(arrays: Sequence[Array]) -> str | None:
    """Why a native kernel cannot take these arrays, if it cannot."""
    for array in arrays:
        if array.dtype != jnp.float32:
            return f"needs float32, not {array.dtype}"
        if any(jax.export.is_symbolic_dim(size) or size == 0 for size in array.shape):
            return f"needs a fixed, non-empty shape, not {array.shape}"
        if jax.typeof(array).sharding.mesh.explicit_axes:
            return "cannot be divided over an explicit mesh axis"
    return library if isinstance(library := _load(), str) else None


def instruction_sets() -> list[str]:
    """The vector instructions that this processor can run, the fastest first."""
    return [name for name in build.INSTRUCTIONS if _loaded().kdjax_can_run(name.encode())]


def saved_floats(kernel: str, sizes: Sequence[int]) -> int:
    """How much a kernel's forward pass keeps of each row for its backward pass."""
    return _loaded().kdjax_saved_floats(kernel.encode(), (ctypes.c_int64 * len(sizes))(*sizes))


def _loaded() -> ctypes.CDLL:
    library = _load()
    assert not isinstance(library, str), library
    return library


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library, registered with XLA, or what is wrong with it."""
    path = build.FOLDER / build.library_name()
    if not path.exists():
        return "was not built"
    try:
        library = ctypes.CDLL(str(path))
        jax.devices("cpu")  # Otherwise JAX would register the handlers later, and fail there.
        for name in ("kdjax_forward", "kdjax_backward"):
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    except (OSError, RuntimeError) as error:
        return f"failed to load ({error})"
    library.kdjax_can_run.restype = ctypes.c_bool
    library.kdjax_saved_floats.restype = ctypes.c_int64
    return library


@functools.cache
def _warn_once(problem: str) -> None:
    warn(
        f"kdjax's native CPU code {problem}, so the LSTM runs as a scan and convolutions run in "
        "XLA, several times more slowly. To build it, install a C++ compiler and run "
        "`python -m kdjax.kernels.native`.",
        RuntimeWarning,
    )
