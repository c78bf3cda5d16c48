"""The KL between two output layers, computed for a chunk of the tokens at a time."""

import functools
import math
from collections.abc import Hashable

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kdjax.losses import _arrays as arrays
from kdjax.losses._softmax_kl import scaled_kl

#: Even a small batch is divided, so that its logits never exist all at once.
_FEWEST_CHUNKS = 4

#: For each batch axis, how many chunks it is dealt into, and its length in one chunk.
Layout = list[tuple[int, int]]


def linear_kl_loss(
    student_features: ArrayLike,
    student_kernel: ArrayLike,
    teacher_features: ArrayLike,
    teacher_kernel: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    reverse: bool = False,
    where: ArrayLike | None = None,
    chunk_size: int = 256,
    axis_name: Hashable | None = None,
) -> Array:
    """`logit_kl_loss` of each side's `features @ kernel`, without holding all the logits.

    The logits are computed a chunk of tokens at a time, and again for the gradient. Under `jit`,
    any batch axis and the vocabulary may be sharded.

    Args:
        student_features: The input of the student's output layer, `[..., D]`.
        student_kernel: That layer's weights, `[D, C]`.
        teacher_features: The same for the teacher, `[..., E]`.
        teacher_kernel: `[E, C]`.
        temperature: T, a scalar or `[...]`.
        reverse: Whether to give `T² KL(student || teacher)`. It cannot be traced.
        where: The rows that count, `[...]`.
        chunk_size: About how many tokens a chunk has for each device. It cannot be traced.
        axis_name: Under `shard_map` or `pmap`, the mapped axis that divides the vocabulary, if any.

    Returns:
        The loss of each row, `[...]`.

    >>> features, kernel = jnp.ones((2, 1)), jnp.array([[0.0, 1.0, 2.0]])
    >>> loss = linear_kl_loss(features, jnp.zeros((1, 3)), features, kernel)
    >>> [round(row, 4) for row in loss.tolist()]
    [0.2662, 0.2662]
    """
    # Half-precision kernels are widened too, or their gradients would be summed in half precision.
    student, student_kernel, teacher, teacher_kernel = arrays.as_floats(
        student_features, student_kernel, teacher_features, teacher_kernel
    )
    if student.ndim == 0 or student_kernel.ndim != 2:
        raise ValueError(
            "student_features and student_kernel must have shapes [..., D] and [D, C], "
            f"not {student.shape} and {student_kernel.shape}."
        )
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}.")
    batch, classes = student.shape[:-1], student_kernel.shape[1]
    arrays.check_shape("student_kernel", student_kernel, (student.shape[-1], classes))
    arrays.check_shape("teacher_features", teacher, batch + (teacher.shape[-1:] or (1,)))
    arrays.check_shape("teacher_kernel", teacher_kernel, (teacher.shape[-1], classes))

    loss = arrays.sharded_automatically(
        functools.partial(_in_chunks, reverse=reverse, chunk_size=chunk_size, axis_name=axis_name),
        arrays.keep(student, where, batch),
        student_kernel,
        arrays.keep(teacher, where, batch),
        teacher_kernel,
        arrays.per_row(temperature, batch, where).astype(student.dtype),
    )
    return arrays.keep(loss, where, batch)


@functools.partial(jax.jit, static_argnames=["reverse", "chunk_size", "axis_name"])
def _in_chunks(
    student: Array,
    student_kernel: Array,
    teacher: Array,
    teacher_kernel: Array,
    temperature: Array,
    *,
    reverse: bool,
    chunk_size: int,
    axis_name: Hashable | None,
) -> Array:
    # Under shard_map this makes the kernels vary over the same devices as the tokens do. Their
    # gradients are then summed over those devices once, rather than once a chunk.
    zero = jnp.zeros_like(student, shape=())
    student_kernel, teacher_kernel = student_kernel + zero, teacher_kernel + zero

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk_loss(chunk: tuple[Array, Array, Array]) -> Array:
        student, teacher, temperature = chunk
        p, q = teacher @ teacher_kernel, student @ student_kernel
        return scaled_kl(axis_name, *((q, p) if reverse else (p, q)), temperature)

    mesh = arrays.mesh_of(student, student_kernel, teacher, teacher_kernel)
    devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
    layout = _layout(temperature.shape, chunk_size, devices)
    chunks = _deal(student, layout), _deal(teacher, layout), _deal(temperature, layout, fill=1)
    return _collect(jax.lax.map(chunk_loss, chunks), layout, temperature.shape)


def _layout(batch: tuple[int, ...], chunk_size: int, devices: int) -> Layout:
    """Divides the last batch axis first. Each axis that is divided still suits the devices."""
    wanted = max(math.ceil(math.prod(batch) / (chunk_size * devices)), _FEWEST_CHUNKS)
    layout: Layout = []
    for size in reversed(batch):
        length = min(size, devices * math.ceil(size / (wanted * devices)))
        count = math.ceil(size / length) if size else 1
        layout.insert(0, (count, length))
        wanted = math.ceil(wanted / count)
    return layout


def _deal(x: Array, layout: Layout, fill: float = 0) -> Array:
    """Stacks the chunks on a new first axis. Of n chunks, each takes every nth token.

    So a chunk draws evenly on all the devices, and no token moves. Slices of neighbouring tokens
    would each lie on one device, and the compiler would gather them.
    """
    rank, rest = len(layout), x.shape[len(layout) :]
    counts, lengths = [count for count, _ in layout], [length for _, length in layout]
    padding = [(0, math.prod(axis) - size) for axis, size in zip(layout, x.shape, strict=False)]
    if any(after for _, after in padding):
        x = jnp.pad(x, padding + [(0, 0)] * len(rest), constant_values=fill)
    x = x.reshape(*(n for count, length in layout for n in (length, count)), *rest)
    x = jnp.moveaxis(x, range(1, 2 * rank, 2), range(rank))
    return x.reshape(math.prod(counts), *lengths, *rest)


def _collect(x: Array, layout: Layout, batch: tuple[int, ...]) -> Array:
    """Undoes `_deal`, for one number a token."""
    rank = len(layout)
    counts, lengths = [count for count, _ in layout], [length for _, length in layout]
    chex.assert_shape(x, (math.prod(counts), *lengths))
    x = jnp.moveaxis(x.reshape(counts + lengths), range(rank), range(1, 2 * rank, 2))
    return x.reshape([math.prod(axis) for axis in layout])[tuple(map(slice, batch))]
