"""What kdjax does about JAX as a whole: its devices, and its compilations."""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

import jax

_MOST_COMPILATIONS = 64
_UNOPTIMISED: dict[str, int] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # Its older code generator takes half the time.
    _UNOPTIMISED["xla_cpu_use_fusion_emitters"] = False

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def use_every_core() -> None:
    """Gives JAX a CPU device for each core, unless JAX has started or a count was chosen.

    XLA runs a small model's step on one core, so a sweep fills a CPU by spreading its runs.
    """
    flag = "xla_force_host_platform_device_count"
    if jax.config.values["jax_num_cpu_devices"] > 0 or flag in os.environ.get("XLA_FLAGS", ""):
        return
    from joblib import cpu_count  # honours affinity and container quotas

    with contextlib.suppress(RuntimeError):  # JAX has started, and keeps the devices it has
        jax.config.update("jax_num_cpu_devices", cpu_count())


def cache_compilations() -> None:
    """Keeps compiled programs on disk, in `JAX_COMPILATION_CACHE_DIR` or the user's cache."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        from platformdirs import user_cache_path

        jax.config.update("jax_compilation_cache_dir", str(user_cache_path("kdjax") / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def memory_of(accelerator: jax.Device) -> int:
    """The bytes that JAX may use on it."""
    return (accelerator.memory_stats() or {}).get("bytes_limit", 2**33)


def bounded_jit(
    function: Callable[Arguments, Result], *, donate_first: bool = False, brief: bool = False
) -> Callable[Arguments, Result]:
    """`jax.jit` with a static first argument, of which only the latest compilations are kept.

    `jax.jit` keeps thousands. On a CPU each holds hundreds of memory maps, and a process that
    reaches Linux's limit on those crashes.

    Args:
        donate_first: Donates the first traced argument.
        brief: It runs so seldom that a CPU would take longer to optimise it than to run it.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        leaves, structure = jax.tree.flatten((args[1:], kwargs))
        signature = (structure, *map(jax.typeof, leaves))
        return _jitted(function, args[0], donate_first, brief, signature)(*args[1:], **kwargs)

    return call


@functools.lru_cache(_MOST_COMPILATIONS)
def _jitted(
    function: Callable[..., Result],
    static: Hashable,
    donate_first: bool,
    brief: bool,
    signature: Hashable,
) -> Callable[..., Result]:
    unoptimised = brief and jax.default_backend() == "cpu"
    # JAX's caches refer weakly to the partial, so its compilation goes when this entry does.
    return jax.jit(
        functools.partial(function, static),
        donate_argnums=(0,) if donate_first else (),
        compiler_options=_UNOPTIMISED if unoptimised else None,
    )
