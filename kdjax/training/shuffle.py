"""Which rows each step takes: a fresh shuffle every epoch, with no sort and no state.

It gives the same rows under `jit` and, for streamed batches, in NumPy.
"""

import functools

import jax
import numpy as np
from chex import Array

from kdjax.hashing import hashed

_ROUNDS = 24


def batch_positions(seed: Array, steps: Array, rows: Array, batch_size: int) -> tuple[Array, Array]:
    """Positions in `range(rows)` and their mask, both `[*steps.shape, batch_size]`.

    They depend on nothing but the arguments, so a run draws the same batches in any sweep. The
    tail of an epoch is filled with masked repeats of its first rows. `seed` and `rows` broadcast
    against `steps`.
    """
    xp = steps.__array_namespace__()
    epoch, batch = xp.divmod(steps, (rows + batch_size - 1) // batch_size)
    offsets = xp.arange(batch_size, dtype=steps.dtype).reshape(*[1] * steps.ndim, -1)
    slots = batch[..., None] * batch_size + offsets
    seeds = hashed(seed ^ hashed(epoch.astype(np.uint32)))[..., None]
    rows = rows[..., None] if rows.ndim else rows
    positions = _permute((slots % rows).astype(np.uint32), rows.astype(np.uint32), seeds)
    return positions.astype(np.int32), slots < rows


def _permute(x: Array, size: Array, seed: Array) -> Array:
    """The swap-or-not shuffle (Hoang, Morris and Rogaway, 2012), which takes a traced size."""
    xp = x.__array_namespace__()

    def swap_or_not(x: Array, round_key: Array) -> Array:
        round_seed = hashed(seed + round_key)
        pivot = round_seed % size
        partner = xp.where(pivot >= x, pivot - x, pivot + size - x)
        return xp.where(hashed(round_seed ^ xp.maximum(x, partner)) >> 31, partner, x)

    round_keys = np.arange(_ROUNDS, dtype=np.uint32) * np.uint32(0x9E3779B9)
    if xp is np:
        return functools.reduce(swap_or_not, round_keys, x)
    return jax.lax.scan(lambda x, key: (swap_or_not(x, key), None), x, round_keys)[0]
