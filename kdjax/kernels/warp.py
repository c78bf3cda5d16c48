"""Per-thread GPU programs in Pallas. This is the only file that knows Mosaic GPU.

A program is written for one thread ("lane"). On a GPU its values are Pallas scalars, one register
each, which differ between lanes because they derive from the thread's index. Pallas's interpreter
has no threads, so there a value is a vector with an element for each lane.

JAX 0.12.2 has no Triton back end, and Mosaic GPU's array operations have no shuffles or stores for
a single thread, so those few instructions are inlined.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import llvm, memref

from kdjax.kernels.mesh import vary_like

Ref = Any  # A Pallas reference to an array in device memory.
Index = tuple[Array | int, ...]

LANES = 128  # in a block

_SCALAR = plgpu.Layout.WG_SPLAT(())
_LOG2_E = 1.4426950408889634


def launch(
    kernel: Callable[..., None],
    grid: tuple[int, ...],
    inputs: Sequence[Array | None],
    outputs: Sequence[tuple[int, ...] | None],
) -> list[Any]:
    """Runs `kernel(block_ids, *input_refs, *output_refs)` for each block of the grid.

    `outputs` lists the shapes of the float32 results. `None`, there or in `inputs`, is passed on.
    Each `vmap` adds an axis to the grid.
    """

    @custom_vmap
    def call(*inputs: Array | None) -> list[Any]:
        return _launch_flat(kernel, grid, inputs, outputs)

    @call.def_vmap
    def call_mapped(size: int, mapped: Sequence[bool | None], *inputs: Array | None) -> tuple:
        is_mapped = [*mapped, *(shape is not None for shape in outputs)]

        @functools.wraps(kernel)
        def kernel_of_one(block: tuple[Array, ...], *refs: Ref) -> None:
            pairs = zip(refs, is_mapped, strict=True)
            kernel(block[1:], *(ref.at[block[0]] if sliced else ref for ref, sliced in pairs))

        shapes = [None if shape is None else (size, *shape) for shape in outputs]
        results = launch(kernel_of_one, (size, *grid), inputs, shapes)
        return results, jax.tree.map(lambda _: True, results)

    return call(*inputs)


def _launch_flat(
    kernel: Callable[..., None],
    grid: tuple[int, ...],
    inputs: Sequence[Array | None],
    outputs: Sequence[tuple[int, ...] | None],
) -> list[Any]:
    """Lays the grid along one axis: CUDA allows 2³¹ − 1 blocks there, and 65,535 on the others."""
    interpreted = _interpreted()

    @functools.wraps(kernel)
    def body(*refs: Ref) -> None:
        index = pl.program_id(0) if interpreted else lax.axis_index("block")
        kernel(_unravel(index, grid), *_with_gaps(refs, [*inputs, *outputs]))

    mesh_axes = jax.typeof(inputs[0]).manual_axis_type
    out_type = [
        jax.ShapeDtypeStruct(shape, jnp.float32, manual_axis_type=mesh_axes)
        for shape in outputs
        if shape is not None
    ]
    blocks = (math.prod(grid),)
    if interpreted:
        call = pl.pallas_call(body, out_type, grid=blocks, interpret=True)
    else:
        # No lane reads what another writes, so there is nothing for a barrier to order.
        params = plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
        )
        call = plgpu.kernel(
            body, out_type=out_type, grid=blocks, grid_names=("block",), compiler_params=params
        )
    results = call(*(array for array in inputs if array is not None))
    return _with_gaps(vary_like(results, inputs), outputs)


def _unravel(index: Array, shape: tuple[int, ...]) -> tuple[Array, ...]:
    """`jnp.unravel_index`, in the few operations that Mosaic GPU has for scalars."""
    inner = []
    for size in map(jnp.int32, reversed(shape[1:])):
        inner.append(lax.rem(index, size))
        index = lax.div(index, size)
    return index, *reversed(inner)


def lane_ids() -> Array:
    if _interpreted():
        return lax.iota(jnp.int32, LANES)
    return _per_lane(mgpu.thread_idx, jnp.int32)


def zeros() -> Array:
    return jnp.zeros(LANES if _interpreted() else (), jnp.float32)


def store(ref: Ref, index: Index, value: Array) -> None:
    """`ref[index] = value`. Lanes that share an index must hold the same value."""
    if _interpreted():
        ref[index] = value
    else:
        # Pallas takes a scalar to be the same in all lanes, so it need not have each store it.
        _per_lane(lambda ref, v: memref.store(v, ref, []), None, value, ref=ref.at[index])


def exchange(value: Array, pattern: int) -> Array:
    """Gives lane `j` the value of lane `j ^ pattern`, for a pattern below 32."""
    if pattern == 0:
        return value
    if _interpreted():
        return value[lane_ids() ^ pattern]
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


def _interpreted() -> bool:
    return jax.default_backend() != "gpu"


def _with_gaps(values: Sequence[Any], pattern: Sequence[Any]) -> list[Any]:
    remaining = iter(values)
    return [None if item is None else next(remaining) for item in pattern]


def _ptx(instruction: str, value: Array) -> Array:
    return _per_lane(
        lambda v: llvm.inline_asm(v.type, [v], instruction, "=f,f"), jnp.float32, value
    )


def _per_lane(emit: Callable[..., Any], dtype: Any, *values: Array, ref: Ref = None) -> Any:
    """Inlines `emit([ref,] *scalars)`, which builds one lane's MLIR and returns a `dtype`."""
    refs = [] if ref is None else [ref]
    result = None if dtype is None else plgpu.ShapeDtypeStruct((), dtype, layout=_SCALAR)

    @plgpu.inline_mgpu(
        arg_types=[plgpu.RefType()] * len(refs) + [_SCALAR] * len(values), return_type=result
    )
    def inlined(_: Any, *args: Any) -> mgpu.FragmentedArray | None:
        scalars = [array.registers.item() for array in args[len(refs) :]]
        scalar = emit(*args[: len(refs)], *scalars)
        if dtype is None:
            return None
        signed = mgpu.utils.is_signed(dtype)
        return mgpu.FragmentedArray.splat(scalar, (), is_signed=signed)

    return inlined(*refs, *values)
