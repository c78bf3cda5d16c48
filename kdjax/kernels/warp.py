"""Programs of one GPU warp. This is the only file that knows Pallas's Triton back end.

Every value in such a program is a vector of 32 numbers, one in each lane. That leaves the
compiler no choice of layout: a value is one register, and lanes talk only through `exchange`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

LANES = 32

_LOG2_E = 1.4426950408889634


def launch(
    kernel: Callable[..., None],
    grid: tuple[int, ...],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
) -> list[Array]:
    """Runs `kernel(*input_refs, *output_refs)` on a warp for each point of the grid.

    `outputs` lists the shapes of the float32 results. `None`, there or in `inputs`, is passed on.
    """
    mesh_axes = jax.typeof(inputs[0]).manual_axis_type
    out_shape = [
        shape and jax.ShapeDtypeStruct(shape, jnp.float32, manual_axis_type=mesh_axes)
        for shape in outputs
    ]
    return pl.pallas_call(
        kernel,
        out_shape=out_shape,
        grid=grid,
        interpret=_interpreted(),
        compiler_params=triton.CompilerParams(num_warps=1, num_stages=1),
    )(*inputs)


def lane_ids() -> Array:
    return lax.iota(jnp.int32, LANES)


def exchange(value: Array, pattern: int) -> Array:
    """Gives lane `j` the value of lane `j ^ pattern`."""
    if pattern == 0:
        return value
    if _interpreted():
        return value.at[lane_ids() ^ pattern].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
    return _ptx(f"shfl.sync.bfly.b32 $0, $1, {pattern}, 31, 0xffffffff;", value)


def sigmoid(x: Array, scale: float = 1.0) -> Array:
    """The logistic function of `scale * x`, in four instructions that are each good to 2 ulp."""
    exponent = x * (-scale * _LOG2_E)
    if _interpreted():
        return 1 / (1 + jnp.exp2(exponent))
    return _ptx("rcp.approx.ftz.f32 $0, $1;", 1 + _ptx("ex2.approx.ftz.f32 $0, $1;", exponent))


def tanh(x: Array) -> Array:
    # The hardware's own tanh is good to only 11 bits.
    return 2 * sigmoid(x, scale=2.0) - 1


def _ptx(instruction: str, value: Array) -> Array:
    result = jax.ShapeDtypeStruct(value.shape, value.dtype)
    return triton.elementwise_inline_asm(
        instruction, args=[value], constraints="=f,f", pack=1, result_shape_dtypes=[result]
    )[0]


def _interpreted() -> bool:
    return jax.default_backend() != "gpu"
