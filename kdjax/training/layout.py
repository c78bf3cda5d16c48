"""Laying runs over devices: how many share a `vmap`, and how their steps are looped."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kdjax.models import LSTM, Model

_AXIS = "runs"
_CPU_CACHE_BYTES = 3 * 2**20
_CPU_WIDTH = 16
_MEMORY_SHARE = 0.25


class Layout(NamedTuple):
    """A group is `width` runs on each device of `mesh`. Groups train one after another.

    Attributes:
        loop: How a chunk repeats its step. "fixed" has a count known at compile time, without
            which an accelerator would ask the host after every step. "counted" takes any count.
            "host" is one step a call.
    """

    mesh: Mesh
    width: int
    loop: Literal["fixed", "counted", "host"]

    @property
    def group_size(self) -> int:
        return self.mesh.size * self.width

    def shared(self, tree: Any) -> Any:
        if (device := self.mesh.devices[0]).platform == "cpu":
            # CPU devices copy a NumPy array each, but share memory that JAX itself has aligned.
            tree = jax.tree.map(np.asarray, jax.device_put(tree, device))
        return jax.device_put(tree, NamedSharding(self.mesh, PartitionSpec()))

    def per_run(self, tree: Any) -> Any:
        return jax.device_put(tree, NamedSharding(self.mesh, PartitionSpec(_AXIS)))

    def over_runs(self, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Maps `function(run, shared)` over the leading axis of `run`."""

        def on_device(runs: Any, shared: Any) -> Any:
            if self.width > 1:
                return jax.vmap(function, (0, None))(runs, shared)
            # `vmap` would turn a lone run's convolutions and products into slower batched ones.
            result = function(jax.tree.map(lambda x: x[0], runs), shared)
            return jax.tree.map(lambda x: x[None], result)

        split = PartitionSpec(_AXIS)
        specs = (split, PartitionSpec())
        return jax.shard_map(
            on_device, mesh=self.mesh, in_specs=specs, out_specs=split, check_vma=False
        )


def plan(model: Model, batch_shape: tuple[int, ...], runs: int, devices: Sequence[Any]) -> Layout:
    """The layout for `runs` runs of `model`."""
    devices = devices[:runs]
    footprint, convolves = _profile(model, batch_shape)
    loop: Literal["fixed", "counted", "host"]
    if devices[0].platform != "cpu":
        memory = (devices[0].memory_stats() or {}).get("bytes_limit", 2**33)
        widest, loop = int(_MEMORY_SHARE * memory) // footprint, "fixed"
    elif convolves:
        # On a CPU, a convolution's gradient is several times slower in a loop or under `vmap`.
        widest, loop = 1, "host"
    else:
        widest, loop = min(_CPU_WIDTH, _CPU_CACHE_BYTES // footprint), "counted"
    runs_a_device = math.ceil(runs / len(devices))
    groups = math.ceil(runs_a_device / max(1, widest))
    return Layout(Mesh(np.array(devices), (_AXIS,)), math.ceil(runs_a_device / groups), loop)


@functools.lru_cache
def _profile(model: Model, batch_shape: tuple[int, ...]) -> tuple[int, bool]:
    """The bytes that one run's step keeps alive, roughly, and whether it convolves."""
    if isinstance(model, LSTM):
        model = model.clone(implementation="scan")  # quicker to trace, and keeps more

    def kept(x: jax.Array) -> Any:
        variables = model.init(jax.random.key(0), x)
        _, backward = jax.vjp(lambda variables: model.apply(variables, x), variables)
        return backward, [variables] * 4  # weights, gradients and Adam's two moments

    trace = jax.make_jaxpr(kept)(jax.ShapeDtypeStruct(batch_shape, np.float32))
    return 4 * sum(out.size for out in trace.out_avals), "conv_general_dilated" in str(trace)
