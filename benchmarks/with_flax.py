"""Stock Flax layers under `vmap` and `scan`, on one fixed batch a run, with plain Adam."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.workloads import CNN_CHANNELS, LEARNING_RATE, Contender, Workload

_OPTIMIZER = optax.adam(LEARNING_RATE)


class Stock(nn.Module):
    work: Workload

    @nn.compact
    def __call__(self, x: Array) -> Array:
        work = self.work
        if work.kind == "lstm":
            for layer in range(work.layers):
                states: list[Any] = []
                for direction in ("forward", "backward")[: work.directions]:
                    cell = nn.OptimizedLSTMCell(work.hidden, name=f"{direction}{layer}")
                    states.append(nn.RNN(cell, reverse=direction == "backward", keep_order=True)(x))
                x = jnp.concatenate(states, -1)
            x = jnp.concatenate([x[:, -1, : work.hidden], x[:, 0, work.hidden :]], -1)
        elif work.kind == "cnn":
            for layer, channels in enumerate(CNN_CHANNELS):
                x = nn.Conv(channels, (3, 3), padding="VALID", name=f"conv{layer}")(x)
                x = nn.max_pool(nn.relu(x), (2, 2), (2, 2))
        else:
            x = nn.relu(nn.Dense(work.hidden, name="dense0")(x))
        return nn.Dense(work.classes, name="head")(x.reshape(len(x), -1))


def _train(work: Workload, state: Any, x: Array, probs: Array, steps: int) -> tuple[Any, Array]:
    def loss(params: Any) -> Array:
        return optax.softmax_cross_entropy(Stock(work).apply({"params": params}, x), probs).mean()

    def step(state: Any, _: None) -> tuple[Any, Array]:
        params, opt_state = state
        value, grads = jax.value_and_grad(loss)(params)
        updates, opt_state = _OPTIMIZER.update(grads, opt_state)
        return (optax.apply_updates(params, updates), opt_state), value

    if steps == 1:
        return step(state, None)
    return jax.lax.scan(step, state, length=steps)


def train(work: Workload, contender: Contender, steps: int) -> None:
    _trainer(work, contender.runs)(steps)


@functools.cache
def _trainer(work: Workload, runs: int) -> Callable[[int], None]:
    # On a CPU a call is cheap, and a loop would slow a convolution's gradient several times over.
    chunk = 1 if jax.default_backend() == "cpu" else 10
    x, probs = (
        jnp.asarray(a.reshape(runs, work.batch_size, *a.shape[1:]))
        for a in work.data(runs * work.batch_size)
    )

    def start(key: Array) -> Any:
        params = Stock(work).init(key, x[0])["params"]
        return params, _OPTIMIZER.init(params)

    state = jax.jit(jax.vmap(start))(jax.random.split(jax.random.key(0), runs))
    advance = jax.jit(
        jax.vmap(lambda state, x, probs: _train(work, state, x, probs, chunk)[0]), donate_argnums=0
    )

    def train(steps: int) -> None:
        nonlocal state
        for _ in range(max(1, steps // chunk)):
            state = advance(state, x, probs)
        jax.block_until_ready(state)

    return train


def mean_losses(work: Workload, params: Any, x: Any, probs: Any, steps: int) -> list[float]:
    """Over `steps` steps from kdjax's parameters."""
    params = {name: _as_cell(p) if "input_kernel" in p else p for name, p in params.items()}
    state = (params, _OPTIMIZER.init(params))
    return [float(jax.jit(_train, static_argnums=(0, 4))(work, state, x, probs, steps)[1].mean())]


def _as_cell(cell: dict[str, np.ndarray]) -> dict[str, Any]:
    parts = {name: dict(zip("ifgo", np.split(p, 4, -1), strict=True)) for name, p in cell.items()}
    return {f"i{gate}": {"kernel": parts["input_kernel"][gate]} for gate in "ifgo"} | {
        f"h{gate}": {"kernel": parts["recurrent_kernel"][gate], "bias": parts["bias"][gate]}
        for gate in "ifgo"
    }
