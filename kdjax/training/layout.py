"""Laying runs over devices: how many share a `vmap`, and how their steps are looped."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kdjax.models import LSTM, Model

_AXIS = "devices"
_CPU_CACHE_BYTES = 3 * 2**20
_CPU_WIDTH = 16
_CPU_MEMORY_BYTES = 2**31  # what a CPU "device" holds is a second copy, so it is kept small
_RUNS_SHARE = 0.25
_DATA_SHARE = 0.25
_BIG_STEP_BYTES = 2**27


class Layout(NamedTuple):
    """A group is `width` runs on each device of `mesh`. Groups train one after another.

    Attributes:
        loop: How a chunk repeats its step. "fixed" has a count known at compile time, without
            which an accelerator would ask the host after every step. "counted" takes any count.
            "host" is one step a call.
        scored_rows: The most rows that a group has the memory to predict at once.
        data_parallel: The group is one run, and each device takes a part of its batch.
    """

    mesh: Mesh
    width: int
    loop: Literal["fixed", "counted", "host"]
    scored_rows: int
    data_parallel: bool = False

    @property
    def group_size(self) -> int:
        return 1 if self.data_parallel else self.mesh.size * self.width

    def has_room_for(self, data: Any) -> bool:
        size = sum(array.nbytes for array in jax.tree.leaves(data))
        return size <= _DATA_SHARE * _memory(self.mesh.devices[0])

    def shared(self, tree: Any) -> Any:
        tree = jax.tree.map(np.asarray, tree)
        if (device := self.mesh.devices[0]).platform == "cpu":
            # CPU devices copy a NumPy array each, but share memory that JAX itself has aligned.
            tree = jax.tree.map(np.asarray, jax.device_put(tree, device))
        return jax.device_put(tree, self._sharding())

    def per_run(self, tree: Any) -> Any:
        return jax.device_put(
            tree, self._sharding() if self.data_parallel else self._sharding(_AXIS)
        )

    def by_rows(self, batch: Any) -> Any:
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
    devices: Sequence[Any],
    *,
    data_parallel: bool = False,
) -> Layout:
    """The layout for `runs` runs of `model`. A lone run is data-parallel if big, or if told to."""
    activations, weights, convolves = _profile(model, batch_shape)
    footprint = activations + 4 * weights  # weights, gradients and Adam's two moments
    room = int(_RUNS_SHARE * _memory(devices[0]))
    loop: Literal["fixed", "counted", "host"]
    if devices[0].platform != "cpu":
        widest, loop = room // footprint, "fixed"
    elif convolves:
        # On a CPU, a convolution's gradient is several times slower in a loop or under `vmap`.
        widest, loop = 1, "host"
    else:
        widest, loop = min(_CPU_WIDTH, _CPU_CACHE_BYTES // footprint), "counted"

    # Dividing a batch pays where its work outweighs summing the gradients.
    big = activations > max(_BIG_STEP_BYTES, weights)
    devices = devices[: batch_shape[0] if runs == 1 and (big or data_parallel) else runs]
    runs_a_device = math.ceil(runs / len(devices))
    width = math.ceil(runs_a_device / math.ceil(runs_a_device / max(1, widest)))
    scored_rows = batch_shape[0] * max(1, room // (width * max(1, activations)))
    return Layout(Mesh(np.array(devices), (_AXIS,)), width, loop, scored_rows, len(devices) > runs)


def without_kernel(model: Model) -> Model:
    """The same function of the same weights, in operations that the compiler can see into."""
    return model.clone(implementation="scan") if isinstance(model, LSTM) else model


def _memory(device: Any) -> int:
    if device.platform == "cpu":
        return _CPU_MEMORY_BYTES
    return (device.memory_stats() or {}).get("bytes_limit", 2**33)


@functools.lru_cache
def _profile(model: Model, batch_shape: tuple[int, ...]) -> tuple[int, int, bool]:
    """The bytes that a step keeps for its gradient, those of the weights, and if it convolves."""
    model = without_kernel(model)  # quicker to trace, and keeps more

    def kept(x: jax.Array) -> Any:
        variables = model.init(jax.random.key(0), x)
        return jax.vjp(lambda variables: model.apply(variables, x), variables)[1], variables

    rows = jax.ShapeDtypeStruct(batch_shape, np.float32)
    trace, shapes = jax.make_jaxpr(kept, return_shape=True)(rows)
    activations, weights = (4 * sum(x.size for x in jax.tree.leaves(part)) for part in shapes)
    return activations, weights, "conv_general_dilated" in str(trace)
