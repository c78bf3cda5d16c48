"""Which rows each step takes: a fresh shuffle every epoch, with no sort and no state."""

import jax
import jax.numpy as jnp
from jax import Array

_ROUNDS = 24


def batch_positions(seed: Array, steps: Array, rows: Array, batch_size: int) -> tuple[Array, Array]:
    """Positions in `range(rows)` and their mask, both `[len(steps), batch_size]`.

    They depend on nothing but the arguments, so a run draws the same batches in any sweep. The
    tail of an epoch is filled with masked repeats of its first rows.
    """
    epoch, batch = jnp.divmod(steps, (rows + batch_size - 1) // batch_size)
    slots = batch[:, None] * batch_size + jnp.arange(batch_size, dtype=steps.dtype)[None]
    seeds = _hash(seed ^ _hash(epoch.astype(jnp.uint32)))[:, None]
    positions = _permute((slots % rows).astype(jnp.uint32), rows.astype(jnp.uint32), seeds)
    return positions.astype(jnp.int32), slots < rows


def _permute(x: Array, size: Array, seed: Array) -> Array:
    """The swap-or-not shuffle (Hoang, Morris and Rogaway, 2012), which takes a traced size."""

    def swap_or_not(x: Array, round_: Array) -> tuple[Array, None]:
        round_seed = _hash(seed + round_ * jnp.uint32(0x9E3779B9))
        pivot = round_seed % size
        partner = jnp.where(pivot >= x, pivot - x, pivot + size - x)
        return jnp.where(_hash(round_seed ^ jnp.maximum(x, partner)) >> 31, partner, x), None

    return jax.lax.scan(swap_or_not, x, jnp.arange(_ROUNDS, dtype=jnp.uint32))[0]


def _hash(x: Array) -> Array:
    """MurmurHash3's finaliser: ample for a shuffle, and far cheaper than Threefry."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
