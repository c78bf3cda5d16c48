"""A sweep's exact settings and the libraries that ran it, as versioned JSON."""

import contextlib
import dataclasses
import functools
import json
import math
import platform
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import numpy as np
import optax

from kdjax.grid import Setting
from kdjax.models.custom import Custom
from kdjax.report.record import Label, Record
from kdjax.training.runs import Outcome, Run

FORMAT = "kdjax-sweep"
VERSION = 1

_LIBRARIES = ("kdjax", "jax", "jaxlib", "flax", "optax", "numpy", "scipy", "pandas", "scikit-learn")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):  # run from a source tree
            found[name] = metadata.version(name)
    return found


def dumps(record: Record) -> str:
    plan = record.plan
    document = {
        "format": FORMAT,
        "version": VERSION,
        "versions": versions(),
        "classes": plan.data.classes,
        "teachers": plan.data.teacher_names,
        "metric": plan.metric,
        **plan.options,
        "best_row": record.best,
        "settings": [_setting(setting, len(plan.data.classes)) for setting in plan.settings],
        "runs": list(map(_run, plan.labels, plan.runs, record.outcomes)),
    }
    return json.dumps(_plain(document), indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def _setting(setting: Setting, classes: int) -> dict[str, Any]:
    return {
        "method": _plain(setting.method) | {"name": setting.method.name},
        "model": setting.model.sized(classes),
        "learning_rate": setting.learning_rate,
        "epochs": setting.epochs,
        "steps": setting.steps,
    }


def _run(label: Label, run: Run, outcome: Outcome) -> dict[str, Any]:
    return {
        "setting": label.setting,
        "split": label.split,
        "seed": label.seed,
        "batch_size": run.batch_size,
        "steps": outcome.history[-1]["step"],
        "train_rows": len(run.problem.labels),
        "labelled_rows": np.count_nonzero(run.problem.labelled),
        "validation_rows": 0 if run.validation is None else len(run.validation.rows),
    }


def _plain(value: Any) -> Any:
    """`value` in JSON's types. Code cannot be saved, so it is named."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, optax.GradientTransformation):
        return "optax.GradientTransformation"
    if isinstance(value, functools.partial):
        return _plain({"function": value.func, "args": value.args, "keywords": value.keywords})
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, Custom):  # only a Linen module has fields to show
        linen = dataclasses.is_dataclass(value.module)
        return _plain(value.module) if linen else {"class": value.module_class.__name__}
    if dataclasses.is_dataclass(value):
        names = [f.name for f in dataclasses.fields(value) if f.name not in ("name", "parent")]
        fields = {name: getattr(value, name, None) for name in names}
        return _plain({"class": type(value).__name__, "settings": fields})
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return str(value)
