"""Whether the fused kernel can run here, and the check that it gives right answers on this card."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdjax.errors import warn
from kdjax.kernels import scan
from kdjax.kernels.cell import Cell

_WARP = 32  # The kernel gives each hidden unit of a row one lane of a warp.
_TOLERANCE = 1e-4  # of an array's largest element; rounding leaves about 1e-6


def runs_kernel() -> bool:
    """Whether the default device is a card that the kernel compiles for, and is right on."""
    device = jax.local_devices()[0]
    return _is_supported(device) and _self_check(device) is None


def obstacle(layers: Sequence[Sequence[Cell]], x: Array) -> str | None:
    """Why the kernel cannot run this problem, if it cannot."""
    if x.dtype != jnp.float32:
        return f"needs float32, not {x.dtype}"
    if any(jax.export.is_symbolic_dim(size) or size == 0 for size in x.shape):
        return f"needs a fixed, non-empty shape, not {x.shape}"
    if any(cells[0].recurrent_kernel.shape[0] > _WARP for cells in layers):
        return f"holds at most {_WARP} hidden units"
    try:
        import kdjax.kernels.warp  # noqa: F401
    except ImportError:
        return "needs Pallas's Mosaic GPU back end, which failed to import"
    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return None  # The kernel is interpreted.
    if not _is_supported(device):
        return (
            "needs an NVIDIA card of compute capability 9.0 or later, or 8.0 from JAX 0.11.2, "
            f"not {device.device_kind} with JAX {jax.__version__}"
        )
    return _self_check(device)


def _is_supported(device: jax.Device) -> bool:
    # In JAX 0.10, Mosaic GPU starts every kernel with an instruction that Ampere lacks.
    oldest = 8 if jax.__version_info__ >= (0, 11, 2) else 9
    is_nvidia = "cuda" in device.client.platform_version.lower()
    return is_nvidia and float(device.compute_capability) >= oldest


@functools.cache
def _self_check(device: jax.Device) -> str | None:
    """What is wrong with the kernel on this card, if anything. It warns of that, once."""
    # First use is usually inside a trace. A new thread is outside it, and outside its mesh.
    with ThreadPoolExecutor(1) as thread:
        try:
            error = thread.submit(_error_against_scan, device).result()
        except Exception as cause:  # Each of the compilers has exceptions of its own.
            fault = f"failed to compile or run on {device.device_kind} ({cause!r:.300})"
        else:
            if error <= _TOLERANCE:
                return None
            fault = f"differs from the scan by {error:.1g} on {device.device_kind}"
    warn(f"The fused LSTM {fault}, so 'auto' uses the slower scan.")
    return fault


def _error_against_scan(device: jax.Device) -> float:
    """The largest relative error in the states and the gradients of two tiny runs."""
    from kdjax.kernels import fused

    rng = np.random.default_rng(0)
    runs, steps, rows, features, hidden = 2, 5, 35, 2, 3  # The rows need two blocks.

    def normal(*shape: int) -> Array:
        return jax.device_put(rng.standard_normal((runs, *shape), np.float32), device)

    gates = 4 * hidden
    cells = [Cell(normal(features, gates), normal(hidden, gates), normal(gates)) for _ in range(2)]
    x, cotangent = normal(steps, rows, features), normal(steps, rows, 2 * hidden)
    lengths = jax.device_put(rng.integers(0, steps + 1, (runs, rows), np.int32), device)

    def results(layer: Callable[..., Array]) -> list[np.ndarray]:
        def one_run(cells: list[Cell], x: Array, lengths: Array, cotangent: Array) -> tuple:
            states, pull_back = jax.vjp(lambda cells, x: layer(cells, x, lengths), cells, x)
            return states, pull_back(cotangent)

        arrays = jax.jit(jax.vmap(one_run))(cells, x, lengths, cotangent)
        return jax.tree.leaves(jax.device_get(arrays))

    pairs = zip(results(fused.layer), results(scan.layer), strict=True)
    errors = [np.abs(ours - right).max() / np.abs(right).max() for ours, right in pairs]
    return float(np.max(errors))
