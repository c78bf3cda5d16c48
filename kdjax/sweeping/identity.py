"""What makes a sweep the same sweep, for a checkpoint or another host to compare."""

import hashlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from kdjax.checkpoint.differences import DIGEST, MEASURED, Identity
from kdjax.problem import lazy
from kdjax.problem.rows import Rows
from kdjax.sweeping.grid import Setting
from kdjax.sweeping.plain import plain
from kdjax.sweeping.plan import Plan
from kdjax.training import optimizer as optimizers

_TRIAL_STEPS = 1000


def describe(plan: Plan) -> Identity:
    """Each entry is named as the user would know it. Devices are no part of it."""
    dataset, exact, options = plan.dataset, plan.exact_dataset, plan.options
    columns = [_columns(setting) for setting in plan.settings]
    names = dict.fromkeys(name for row in columns for name in row)
    identity = {
        "the shape of x": dataset.rows.values.shape,
        "x": _digest(dataset.rows),
        "the finer digits of x": None if exact is dataset else _digest(exact.rows),
        "the columns of x": dataset.encoder.feature_names,
        "the categories of x": _digest(_as_bytes(dataset.encoder.to_json()["columns"])),
        "scale": dataset.encoder.scales,
        "y": _digest(dataset.labels),
        "classes": dataset.classes.names,
        "the teachers' classes": [teacher.classes for teacher in plan.queries.teachers.values()],
        "validation": _digest(dataset.validation and _as_numbers(*dataset.validation)),
        "splits": list(dict.fromkeys(name for name, _ in dataset.split_numbers)),
        "the rows that train and validate": _digest(dataset.splits),
        "seeds": plan.seeds,
        "metric": options.metric,
        "precision": options.precision,
        "fill": dataset.encoder.fill,
        "augment": plan.augment,
        **{f"the setting {name}": [row.get(name) for row in columns] for name in names},
        "optimizer": _behaviour(options.optimizer),
        "initial_variables": _digest(options.initial_variables),
    }
    return _portable(identity)


def _portable(value: object) -> Any:
    # A function's module may differ between a script and an import, or between releases of JAX.
    return plain(value, lambda code: code.__qualname__)


def _as_numbers(rows: Rows, names: np.ndarray) -> tuple[Rows, np.ndarray]:
    return rows, _as_bytes(names)


def _as_bytes(value: object) -> np.ndarray:
    return np.frombuffer(str(plain(value)).encode(), np.uint8)


def _columns(setting: Setting) -> dict[str, Any]:
    columns = {}
    for kind in ("method", "model"):
        described = _portable(getattr(setting, kind))
        columns[kind] = described["class"]
        for name, value in described.get("settings", {}).items():
            columns[f"{name} of the {kind}"] = value
    return columns | setting.training._asdict()


def _digest(tree: object) -> dict[str, str]:
    digest = hashlib.sha256()
    for array in jax.tree.leaves(tree):
        digest.update(str(np.shape(array)).encode())
        for block in _blocks(array):
            # NumPy's default integer differs between platforms.
            digest.update(
                np.ascontiguousarray(block, "<i8" if block.dtype.kind == "i" else None).tobytes()
            )
    return {DIGEST: digest.hexdigest()}


def _blocks(array: Any) -> Iterable[np.ndarray]:
    array = array if isinstance(array, lazy.LazyArray) else np.atleast_1d(np.asarray(array))
    return (array[block] for block in lazy.blocks(np.arange(len(array)), array))


def _behaviour(optimizer: optimizers.Optimizer) -> Any:
    """An optimiser hides its settings in closures, so it is known by the steps that it takes."""
    if optimizer is optimizers.clipped_adam:
        return {MEASURED: []}
    built = optimizers.build(optimizer, jnp.float32(0.01), jnp.int32(_TRIAL_STEPS))
    update = optax.with_extra_args_support(built).update
    start = ({"head": {"kernel": np.ones((2, 2), np.float32)}}, None)

    def step(state: Any, size: jax.Array) -> tuple[Any, jax.Array]:
        updates, state = update(jax.tree.map(lambda x: size * x, start), state, start, value=size)
        return state, optax.tree.norm(updates)

    sizes = 100 / jnp.arange(1.0, _TRIAL_STEPS + 1)
    try:
        norms = jax.lax.scan(step, built.init(start), sizes)[1]
    except Exception:  # It was written for the model's own parameters, and can only be named.
        return optimizer
    return {MEASURED: np.asarray(norms)[[0, 1, 10, 100, 500]]}
