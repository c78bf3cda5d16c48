"""Settings in JSON's types, and as a table shows them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import optax

from kdjax.checkpoint.differences import MEASURED
from kdjax.models.custom import Custom
from kdjax.sweeping import fields
from kdjax.training.schedules import Schedule


def _full_name(code: Any) -> str:
    return f"{code.__module__}.{code.__qualname__}"


def plain(value: Any, name_of: Callable[[Any], str] = _full_name) -> Any:
    """`value` in JSON's types. Code cannot be saved, so it is named."""
    again = functools.partial(plain, name_of=name_of)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Schedule):
        return again({MEASURED: value.values})
    if hasattr(value, "__qualname__"):
        return name_of(value)
    if isinstance(value, optax.GradientTransformation):
        return "optax.GradientTransformation"
    if isinstance(value, functools.partial):
        return again({"function": value.func, "args": value.args, "keywords": value.keywords})
    if hasattr(value, "tolist"):
        return again(value.tolist())
    if isinstance(value, Custom) and isinstance(value.module, nn.Module):
        return again(value.module)
    if isinstance(value, Custom):
        return again({"class": value.module_class.__name__, "settings": fields.values(value)})
    if dataclasses.is_dataclass(value):
        names = [f.name for f in dataclasses.fields(value) if f.name not in ("name", "parent")]
        settings = {name: getattr(value, name, None) for name in names}
        return again({"class": type(value).__name__, "settings": settings})
    if isinstance(value, Mapping):
        return {str(key): again(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(again, value))
    # An object's default text holds its address, which differs from one process to the next.
    return name_of(type(value)) if " at 0x" in str(value) else str(value)


def label(code: object) -> str:
    """What a table calls an optimizer or a schedule.

    >>> label(optax.lion), label(functools.partial(optax.sgd, momentum=0.9)), label(optax.sgd(1))
    ('lion', 'sgd(momentum=0.9)', 'ready')
    """
    if isinstance(code, functools.partial):
        keywords = (f"{name}={plain(value, label)}" for name, value in code.keywords.items())
        return f"{label(code.func)}({', '.join(keywords)})"
    if isinstance(code, optax.GradientTransformation):
        return "ready"
    if isinstance(code, str | Schedule):
        return str(code)
    return getattr(code, "__name__", type(code).__name__)
