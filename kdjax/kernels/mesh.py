"""Keeps hand-written gradients and kernels well typed under `shard_map`."""

from typing import Any

import jax
from jax import Array, lax


def vary_like(tree: Any, reference: Any) -> Any:
    """Makes every leaf of `tree` vary over all the mesh axes that `reference`'s leaves do."""
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(reference)))

    def cast(array: Array) -> Array:
        missing = tuple(axes - _varying_axes(array))
        return lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, tree)


def _varying_axes(array: Array) -> frozenset:
    return jax.typeof(array).manual_axis_type.varying
