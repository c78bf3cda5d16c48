"""What a figure was measured on."""

import functools

import cpuinfo
import jax
import joblib


@functools.cache
def describe() -> str:
    device = jax.devices()[0]
    if device.platform != "cpu":
        return f"{device.device_kind}, jax {jax.__version__}"
    processor = cpuinfo.get_cpu_info().get("brand_raw", "CPU")
    cores = joblib.cpu_count()
    return f"{cores} core{'s' * (cores > 1)} of {processor}, jax {jax.__version__}"
