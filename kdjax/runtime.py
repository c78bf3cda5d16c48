"""Process-wide JAX settings. They take effect only before JAX first computes."""

import contextlib
import os

import jax


def use_every_core() -> None:
    """Gives JAX a CPU device for each core, unless the count was already chosen.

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
