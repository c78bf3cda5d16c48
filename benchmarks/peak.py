"""The arithmetic peak: the best rate that any library reaches on a large float32 product."""

import functools
import timeit

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.jobs import Measure, Result
from experiments.hardware import describe

_REPEATS = 8


def prepare(quick: bool) -> Measure:
    on_gpu = jax.default_backend() == "gpu"
    size = 256 if quick else 8192 if on_gpu else 2048
    matrix = np.random.default_rng(0).standard_normal((size, size), np.float32)
    in_jax, in_torch = jnp.asarray(matrix), torch.tensor(matrix, device="cuda" if on_gpu else "cpu")
    dot = jax.jit(functools.partial(jnp.dot, precision="highest"))
    torch.set_float32_matmul_precision("highest")
    products = {
        "JAX": lambda: dot(in_jax, in_jax).block_until_ready(),
        "PyTorch": lambda: (in_torch @ in_torch)[0, 0].item(),
    }
    if not on_gpu:
        products["NumPy"] = lambda: matrix @ matrix

    def measure() -> Result:
        rates = {
            library: round(2e-9 * size**3 / min(timeit.repeat(product, number=1, repeat=_REPEATS)))
            for library, product in products.items()
        }
        return {"hardware": describe(), "gigaflops": rates}

    return measure
