"""Laying runs over devices: how many share a `vmap`, and how their steps are looped."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, cast

import chex
import jax
import numpy as np
from jax.extend.core import Var
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from kdjax.models import Model

_AXIS = "devices"
_CPU_CACHE_BYTES = 3 * 2**20
_CPU_WIDTH = 16
_CPU_MEMORY_BYTES = 2**31  # what a CPU "device" holds is a second copy, so it is kept small
_RUNS_SHARE = 0.25
_DATA_SHARE = 0.25
_BIG_STEP_BYTES = 2**27
_MOST_WIDTH = 2**15  # `vmap` makes the runs an axis of a CUDA grid, which ends at 65,535
_FEW_ROWS = 4096
_PADDED_BYTES = 2**24

Tree = TypeVar("Tree")


class Layout(NamedTuple):
    """A group is `width` runs on each device of `mesh`. Groups train one after another.

    Attributes:
        loop: How a chunk repeats its step. "fixed" has a count known at compile time, without
            which an accelerator would ask the host after every step. "counted" takes any count.
            "host" is one step a call.
        scored_rows: The most rows that a group has the memory to predict at once.
        planned_bytes: What a step of the group is expected to take on each device, data aside.
        data_parallel: The group is one run, and each device takes a part of its batch.
    """

    mesh: Mesh
    width: int
    loop: Literal["fixed", "counted", "host"]
    scored_rows: int
    planned_bytes: int
    data_parallel: bool = False

    @property
    def group_size(self) -> int:
        return 1 if self.data_parallel else self.mesh.size * self.width

    def has_room_for(self, data_bytes: int) -> bool:
        return data_bytes <= _DATA_SHARE * _memory(self.mesh.devices[0])

    def shared(self, tree: Tree) -> Tree:
        tree = jax.tree.map(np.asarray, tree)
        if (device := self.mesh.devices[0]).platform == "cpu":
            # CPU devices copy a NumPy array each, but share memory that JAX itself has aligned.
            tree = jax.tree.map(np.asarray, jax.device_put(tree, device))
        return jax.device_put(tree, self._sharding())

    def per_run(self, tree: Tree) -> Tree:
        return jax.device_put(
            tree, self._sharding() if self.data_parallel else self._sharding(_AXIS)
        )

    def by_rows(self, batch: Tree) -> Tree:
        """Divides a traced batch among the devices, if they share a run.

        The compiler divides the step to match, and the program stays that of one device. So
        batch statistics and dropout come out the same, in anyone's module.
        """
        if not self.data_parallel:
            return batch
        return jax.lax.with_sharding_constraint(batch, self._sharding(_AXIS))

    def over_runs(self, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Maps `function(run, shared)` over the leading axis of `run`."""

        def on_device(runs: Any, shared: Any) -> Any:
            if self.width > 1:
                return jax.vmap(function, (0, None))(runs, shared)
            # `vmap` would turn a lone run's convolutions and products into slower batched ones.
            result = function(jax.tree.map(lambda x: x[0], runs), shared)
            return jax.tree.map(lambda x: x[None], result)

        if self.data_parallel:
            whole = self._sharding()
            return lambda *args: jax.lax.with_sharding_constraint(on_device(*args), whole)
        split = PartitionSpec(_AXIS)
        specs = (split, PartitionSpec())
        return jax.shard_map(
            on_device, mesh=self.mesh, in_specs=specs, out_specs=split, check_vma=False
        )

    def _sharding(self, *axes: str) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*axes))


def plan(
    model: Model,
    batch_shape: tuple[int, ...],
    runs: int,
    devices: Sequence[jax.Device],
    *,
    dtype: DTypeLike = np.float32,
    data_parallel: bool = False,
) -> Layout:
    """The layout for `runs` runs of `model`. A lone run is data-parallel if big, or if told to."""
    dtype = np.dtype(dtype)
    activations, weights, loops_on_cpu = _profile(model, batch_shape, dtype)
    footprint = activations + 4 * weights  # weights, gradients and Adam's two moments
    room = int(_RUNS_SHARE * _memory(devices[0]))
    loop: Literal["fixed", "counted", "host"]
    if devices[0].platform != "cpu":
        footprint = _peak_activations(model, batch_shape, dtype) + 4 * weights
        widest, loop = min(_MOST_WIDTH, room // footprint), "fixed"
    elif not loops_on_cpu:
        widest, loop = 1, "host"
    else:
        widest, loop = min(_CPU_WIDTH, _CPU_CACHE_BYTES // footprint), "counted"

    # Dividing a batch pays where its work outweighs summing the gradients.
    big = activations > max(_BIG_STEP_BYTES, weights)
    devices = devices[: batch_shape[0] if runs == 1 and (big or data_parallel) else runs]
    runs_a_device = math.ceil(runs / len(devices))
    width = math.ceil(runs_a_device / math.ceil(runs_a_device / max(1, widest)))
    scored_rows = batch_shape[0] * max(1, room // (width * max(1, activations)))
    mesh = Mesh(np.array(devices), (_AXIS,))
    return Layout(mesh, width, loop, scored_rows, width * footprint, len(devices) > runs)


def nbytes(tree: chex.ArrayTree) -> int:
    return sum(array.nbytes for array in jax.tree.leaves(tree))


def rounded_up(count: int) -> int:
    """One of four sizes an octave, so that inputs of many sizes share few compilations.

    >>> [rounded_up(count) for count in (1, 8, 9, 100, 1000)]
    [8, 8, 10, 112, 1024]
    """
    unit = 1 << max(0, (count - 1).bit_length() - 3)
    return max(8, math.ceil(count / unit) * unit)


def padded_rows(count: int) -> int:
    """How many rows to keep on the device, where spare ones cost memory but no time."""
    return rounded_up(count) if count > _FEW_ROWS else max(256, 1 << (count - 1).bit_length())


def pad_rows(tree: Tree) -> Tree:
    """Pads small data, so that a fit on a few more rows needs no new compilation."""
    if nbytes(tree) > _PADDED_BYTES:
        return tree
    return jax.tree.map(
        lambda x: np.pad(x, [(0, padded_rows(len(x)) - len(x))] + [(0, 0)] * (x.ndim - 1)), tree
    )


def _memory(device: jax.Device) -> int:
    if device.platform == "cpu":
        return _CPU_MEMORY_BYTES
    return (device.memory_stats() or {}).get("bytes_limit", 2**33)


@functools.lru_cache
def _profile(model: Model, batch_shape: tuple[int, ...], dtype: DTypeLike) -> tuple[int, int, bool]:
    """The bytes that a step keeps for its gradient, those of the weights, and `loops_on_cpu`."""
    portable = model.portable()  # quicker to trace, and keeps more

    def kept(x: jax.Array) -> tuple[chex.ArrayTree, chex.ArrayTree]:
        variables = portable.init(jax.random.key(0), x)
        return jax.vjp(lambda variables: portable.apply(variables, x), variables)[1], variables

    shapes = jax.eval_shape(kept, jax.ShapeDtypeStruct(batch_shape, dtype))
    activations, weights = (4 * sum(x.size for x in jax.tree.leaves(part)) for part in shapes)
    return activations, weights, model.loops_on_cpu(batch_shape[1:], dtype)


@functools.lru_cache
def _peak_activations(model: Model, batch_shape: tuple[int, ...], dtype: DTypeLike) -> int:
    """The most bytes that an accelerator holds for a step, the weights and their state aside."""
    portable, rows = model.portable(), jax.ShapeDtypeStruct(batch_shape, dtype)
    variables = jax.eval_shape(lambda x: portable.init(jax.random.key(0), x), rows)

    def size(value: Var) -> int:
        array = cast(jax.core.ShapedArray, value.aval)
        return array.size * array.dtype.itemsize

    def kept(form: Model) -> int:
        def pull_back(variables: chex.ArrayTree, x: jax.Array) -> chex.ArrayTree:
            return jax.vjp(lambda variables: form.apply(variables, x), variables)[1]

        jaxpr = jax.make_jaxpr(pull_back)(variables, rows).jaxpr
        arrays = {value for value in jaxpr.outvars if isinstance(value, Var)}
        return sum(map(size, arrays - set(jaxpr.invars[:-1])))

    residuals = kept(portable)
    if model != portable:
        # A trace that leaves the choice of a kernel to the compiler keeps both forms' arrays.
        traced = kept(model)
        residuals = traced - residuals if traced > residuals else traced

    # The backward pass also holds the gradients of one layer's input and output. Only what
    # depends on the weights has a gradient.
    forward = jax.make_jaxpr(portable.apply)(variables, rows).jaxpr
    learned, largest = set(forward.invars[:-1]), 0
    for equation in forward.eqns:
        if any(isinstance(value, Var) and value in learned for value in equation.invars):
            learned.update(equation.outvars)
            largest = max([largest, *map(size, equation.outvars)])
    return int(model.stored_share * residuals) + 2 * largest
