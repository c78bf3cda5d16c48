"""Times function matching, with shifts, flips and mixup, against hand-written jitted loops.

Both sides have the same models, clipping and schedule, and ask the teacher once a step. The loop
is written in several ways, and the fastest counts.
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from jax.sharding import Mesh, PartitionSpec

import kdjax
from benchmarks import tables, timing, with_kdjax
from benchmarks.jobs import Measure, Result
from experiments.hardware import describe
from kdjax import augment
from kdjax.models import CNN, MLP, Model

_SHIFT = 2
_CLASSES = 10
_STEPS_A_CALL = 50


class Pair(NamedTuple):
    teacher: Model
    student: Model
    batch_size: int = 64


PAIRS = {
    "MLP": Pair(MLP(1024, 2, _CLASSES), MLP(64, 1, _CLASSES)),
    "CNN": Pair(CNN((96, 192), _CLASSES), CNN((8, 16), _CLASSES)),
}


def _by_hand(
    pair: Pair, weights: Any, images: np.ndarray, rates: np.ndarray, devices: int, together: int
) -> Callable[[int], object]:
    """Each device takes a part of the runs, `together` at a time, and of the teacher's batch."""
    size, side = pair.batch_size, images.shape[1]

    def optimizer(rate: jax.Array) -> optax.GradientTransformation:
        schedule = lambda step: rate * optax.cosine_decay_schedule(1, 10**5)(step)  # noqa: E731
        return optax.chain(optax.clip_by_global_norm(5), optax.adam(schedule))

    def batch(key: jax.Array, padded: jax.Array) -> jax.Array:
        rows, top, left, flips, shares = jax.random.uniform(key, (5, size))
        corners = (jnp.stack([top, left], 1) * (2 * _SHIFT + 1)).astype(int)
        x = padded[(rows * len(padded)).astype(int)]
        x = jax.vmap(lambda one, at: jax.lax.dynamic_slice(one, (*at, 0), (side, side, 1)))(
            x, corners
        )
        x = jnp.where(flips[:, None, None, None] < 0.5, x[:, :, ::-1], x) / 255
        return x + shares[:, None, None, None] * (jnp.roll(x, 1, 0) - x)

    def learn(x: jax.Array, probs: jax.Array, run: Any) -> Any:
        params, state, rate = run
        loss = lambda p: optax.softmax_cross_entropy(pair.student.apply(p, x)[0], probs).mean()  # noqa: E731
        updates, state = optimizer(rate).update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state, rate

    def steps(runs: Any, key: jax.Array, padded: jax.Array, weights: Any) -> Any:
        def step(runs: Any, key: jax.Array) -> tuple[Any, None]:
            x = batch(key, padded)
            own = x.reshape(devices, -1, *x.shape[1:])[jax.lax.axis_index("devices")]
            probs = jax.nn.softmax(pair.teacher.apply(weights, own)[0])
            one = functools.partial(learn, x, jax.lax.all_gather(probs, "devices", tiled=True))
            return jax.lax.map(one, runs, batch_size=together if together > 1 else None), None

        return jax.lax.scan(step, runs, jax.random.split(key, _STEPS_A_CALL))[0]

    mesh, split = Mesh(jax.devices()[:devices], ("devices",)), PartitionSpec("devices")
    specs = (split, *[PartitionSpec()] * 3)
    sharded = jax.shard_map(steps, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)
    compiled = jax.jit(sharded, donate_argnums=0)
    params = jax.jit(pair.student.init)(jax.random.key(0), images[:1] / np.float32(255))
    first = jax.jit(jax.vmap(lambda rate: (params, optimizer(rate).init(params), rate)))
    padded = np.pad(images, [(0, 0), (_SHIFT, _SHIFT), (_SHIFT, _SHIFT), (0, 0)], "edge")
    shared = jax.device_put((padded, weights), jax.NamedSharding(mesh, PartitionSpec()))

    def train(count: int) -> None:
        runs = jax.device_put(first(rates), jax.NamedSharding(mesh, split))
        for call in range(count // _STEPS_A_CALL):
            runs = compiled(runs, jax.random.key(call), *shared)
        jax.block_until_ready(runs)

    return train


def _by_kdjax(
    pair: Pair, weights: Any, images: np.ndarray, rates: np.ndarray, changes: bool = True
) -> Callable[[int], object]:
    teacher = kdjax.Teacher.from_jax(
        lambda weights, x: pair.teacher.apply(weights, x / 255), variables=weights, outputs="logits"
    )
    transforms = [augment.Shift(_SHIFT), augment.Flip(), augment.Mixup()] if changes else None
    options: dict[str, Any] = {"model": pair.student, "method": "hinton", "temperature": 1}
    options |= {"grid": {"learning_rate": rates.tolist()}, "batch_size": pair.batch_size}
    # With labelled rows to validate on, none are held out. A check comes every 50 steps.
    options |= {"validation": (images[:_CLASSES], np.arange(_CLASSES)), "augment": transforms}
    options |= {"devices": with_kdjax.devices(), "progress": False}
    return lambda steps: kdjax.sweep(images, teachers=[teacher], steps=steps, **options)


def _host_microseconds(train: Callable[[int], object], steps: int = 400) -> float:
    def seconds(count: int) -> float:
        start = time.thread_time()
        train(count)
        return time.thread_time() - start

    return 1e6 * (seconds(_STEPS_A_CALL + steps) - seconds(_STEPS_A_CALL)) / steps


def prepare_pair(pair: Pair, runs: int, quick: bool) -> Measure:
    """Its times are microseconds for a step of all the runs."""
    shape = (_STEPS_A_CALL * pair.batch_size, 28, 28, 1)
    images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    weights = jax.jit(pair.teacher.init)(jax.random.key(1), images[:1] / np.float32(255))
    given = (pair, weights, images, np.geomspace(1e-4, 1e-2, runs, dtype=np.float32))
    forms = {(1, runs)}
    if jax.default_backend() == "cpu" and not quick and runs > 1:
        cores = jax.device_count()
        forms |= {(cores, runs // cores), (cores, 1)}
    trains = {f"by hand, {form}": _by_hand(*given, *form) for form in sorted(forms)}
    trains |= {"kdjax": _by_kdjax(*given), "unchanged rows": _by_kdjax(*given, changes=False)}
    for train in trains.values():
        train(_STEPS_A_CALL)  # compiles

    def measure() -> Result:
        trainers = {name: timing.Trainer(one, 1, _STEPS_A_CALL) for name, one in trains.items()}
        rounds = timing.microseconds(trainers, 0.01 if quick else 1, 1 if quick else 3)
        times = {name: statistics.median(values) for name, values in rounds.items()}
        with_changes, without = map(_host_microseconds, [trains["kdjax"], trains["unchanged rows"]])
        return {
            "runs": runs,
            "by_hand": min(time for name, time in times.items() if name.startswith("by hand")),
            "kdjax": times["kdjax"],
            "unchanged_rows": times["unchanged rows"],
            "added_host": with_changes - without,
        }

    return measure


def prepare(quick: bool) -> Measure:
    """The job of the GPU command."""
    with_kdjax.start(quick)
    small = MLP(2, outputs=_CLASSES)
    pair, runs = (Pair(small, small, 2), 2) if quick else (PAIRS["CNN"], 64)
    measure = prepare_pair(pair, runs, quick)
    return lambda: {"hardware": describe(), "rows": [{"student": "CNN"} | measure()]}


def main() -> None:
    with_kdjax.start(quick=False)
    rows = [
        {"student": name} | prepare_pair(pair, runs, quick=False)()
        for name, pair in PAIRS.items()
        for runs in (1, 16)
    ]
    tables.write("matching", pd.DataFrame(rows))


if __name__ == "__main__":
    main()
