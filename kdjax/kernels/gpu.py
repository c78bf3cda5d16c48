"""Whether the fused kernel can run here."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from kdjax.kernels.cell import Cell

_WARP = 32  # The kernel gives each hidden unit of a row one lane of a warp.


def runs_kernel() -> bool:
    """Whether the default device is one that Mosaic GPU compiles for: NVIDIA Hopper or later."""
    device = jax.local_devices()[0]
    return (
        "cuda" in device.client.platform_version.lower() and float(device.compute_capability) >= 9
    )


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
    return None
