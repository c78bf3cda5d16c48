"""What a figure was measured on."""

import functools
import platform

import jax
import joblib


@functools.cache
def describe() -> str:
    device = jax.devices()[0]
    if device.platform != "cpu":
        return f"{device.device_kind}, jax {jax.__version__}"
    cores = joblib.cpu_count()
    return f"{cores} core{'s' * (cores > 1)} of {_processor()}, jax {jax.__version__}"


def _processor() -> str:
    try:
        import cpuinfo
    except ImportError:  # The benchmarks' trial runs without it.
        return platform.machine()
    return cpuinfo.get_cpu_info().get("brand_raw", "CPU")
