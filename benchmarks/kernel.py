"""Checks the fused LSTM's values and gradients against the scan's, at sizes that need a card."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import with_kdjax
from benchmarks.jobs import Measure, Result
from benchmarks.workloads import WORKLOADS, Workload
from experiments.hardware import describe
from kdjax.models.base import Model, Variables

_RUNS = 2
_TOLERANCE = 1e-4  # of an array's largest element
_SHAPES = {
    **{name: WORKLOADS[name] for name in ("PED-8", "HAR-8", "ICU-16")},
    "odd sizes": Workload("lstm", (13, 3), 37, 2, hidden=7, layers=2, directions=2),
    "a whole warp": Workload("lstm", (9, 2), 3, 2, hidden=32, layers=2),
}
_TINY = {"tiny": Workload("lstm", (2, 1), 2, 2, hidden=1)}  # A CPU interprets the kernel.


def prepare(quick: bool) -> Measure:
    errors = {name: _error(work) for name, work in (_TINY if quick else _SHAPES).items()}
    result: Result = {"hardware": describe(), "errors": errors}
    if wrong := [f"{e:.1g} on {name}" for name, e in errors.items() if not e <= _TOLERANCE]:
        result = {"failed": f"the kernel differs from the scan by {', '.join(wrong)}"}
    return lambda: result


def _error(work: Workload) -> float:
    """The largest relative error, over runs with their own weights and rows of unequal length."""
    rng, x = np.random.default_rng(0), work.data(work.batch_size)[0]
    lengths = rng.integers(1, x.shape[1] + 1, len(x), np.int32)
    fused, scan = (with_kdjax.model(work, name).sized(2) for name in ("fused", "scan"))
    weights = jax.tree.map(
        lambda like: rng.uniform(-0.3, 0.3, (_RUNS, *like.shape)).astype(np.float32),
        jax.eval_shape(scan.init, jax.random.key(0), x),
    )

    def results(model: Model) -> list[np.ndarray]:
        def loss(variables: Variables, x: Array) -> tuple[Array, Array]:
            features = model.apply(variables, x, lengths).features  # type: ignore[union-attr]
            return jnp.sin(features).sum(), features

        runs = jax.vmap(jax.grad(loss, (0, 1), has_aux=True), (0, None))
        return jax.tree.leaves(jax.device_get(jax.jit(runs)(weights, x)))

    pairs = zip(results(fused), results(scan), strict=True)
    # The head takes no part, so its gradient is zero.
    return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs if b.any()]))
