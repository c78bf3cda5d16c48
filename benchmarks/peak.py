"""The arithmetic peak: the best rate that any library reaches on a large float32 product."""

import functools
import timeit

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.jobs import Apart, Measure, Result
from experiments.hardware import describe

_REPEATS = 8


def prepare(quick: bool) -> Measure:
    torch = Apart("benchmarks.with_torch")
    torch.call("check_platform", jax.default_backend())
    on_gpu = jax.default_backend() == "gpu"
    size = 256 if quick else 8192 if on_gpu else 2048
    matrix = np.random.default_rng(0).standard_normal((size, size), np.float32)
    in_jax, dot = jnp.asarray(matrix), jax.jit(functools.partial(jnp.dot, precision="highest"))
    products = {"JAX": lambda: dot(in_jax, in_jax).block_until_ready()}
    if not on_gpu:
        products["NumPy"] = lambda: matrix @ matrix
    products["JAX"]()

    def measure() -> Result:
        times = {
            library: min(timeit.repeat(product, number=1, repeat=_REPEATS))
            for library, product in products.items()
        }
        times["PyTorch"] = torch.call("product_seconds", size, _REPEATS)
        rates = {library: round(2e-9 * size**3 / seconds) for library, seconds in times.items()}
        return {"hardware": describe(), "gigaflops": rates}

    return measure
