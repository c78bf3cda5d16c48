"""From a grid and keywords to the settings of each run."""

import dataclasses
import itertools
import math
import numbers
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from kdjax.errors import InputError
from kdjax.methods import Method, as_method
from kdjax.models import Model
from kdjax.models.catalogue import as_model

MOST_RUNS = 1_000_000
_MOST_COUNT = 2**31
_MOST_ITEMS = 10_000
_COUNTS = ("epochs", "steps", "batch_size")


class Setting(NamedTuple):
    """One point of a grid. `point` holds its values as the user wrote them."""

    point: dict[str, Any]
    method: Method
    model: Model
    learning_rate: float
    epochs: int | None
    steps: int | None
    batch_size: int | None


def expand(
    grid: Mapping[str, Iterable[Any]], fixed: dict[str, Any], *, ready_optimizer: bool = False
) -> list[Setting]:
    """Every combination in `grid` that its method allows, on top of the `fixed` values."""
    if ready_optimizer and "learning_rate" in grid:
        raise InputError("A ready optimizer has its own rate. To sweep it, pass optax.adam, say.")
    if ready_optimizer and fixed["learning_rate"] is not None:
        warnings.warn("learning_rate= is not used: a ready optimizer has its own.", stacklevel=3)
    if both := [
        name for name in grid if name not in ("model", "method") and fixed.get(name) is not None
    ]:
        warnings.warn(f"{both[0]}= is not used, since the grid has its own values.", stacklevel=3)
    axes = {name: _axis(name, values) for name, values in grid.items()}
    check_size(math.prod(map(len, axes.values())))
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    settings = [_setting(point, fixed | point) for point in points]
    allowed = [setting for setting in settings if not setting.method.rules_out()]
    if len(allowed) < len(settings):
        first = next(setting for setting in settings if setting.method.rules_out())
        reason = first.method.rules_out()
        if not allowed:
            raise InputError(f"Invalid settings, {first.method}: {reason}.")
        warnings.warn(
            f"Skipped {len(settings) - len(allowed)} of {len(settings)} grid points, such as "
            f"{first.point}: {reason}.",
            stacklevel=3,
        )
    return allowed


def as_seeds(seeds: Iterable[int] | int) -> list[int]:
    given = range(seeds) if isinstance(seeds, int | np.integer) else seeds
    seeds = list(itertools.islice(given, MOST_RUNS + 1))
    check_size(len(seeds))
    whole = all(isinstance(seed, int | np.integer) and 0 <= seed < 2**32 for seed in seeds)
    if not seeds or not whole or len(set(seeds)) < len(seeds):
        raise InputError(f"Seeds must be distinct whole numbers from 0 to 2**32 - 1, not {seeds}.")
    return list(map(int, seeds))


def check_size(runs: int) -> None:
    if runs > MOST_RUNS:
        raise InputError(f"This sweep has more runs than the limit, {MOST_RUNS:,}.")


def _axis(name: str, values: Iterable[Any]) -> list[Any]:
    listed = isinstance(values, Iterable) and not isinstance(values, str)
    if not listed or not (axis := list(itertools.islice(values, MOST_RUNS + 1))):
        raise InputError(f"grid[{name!r}] must be a list of values, not {values!r}.")
    check_size(len(axis))
    if len(set(map(repr, axis))) < len(axis):
        raise InputError(f"grid[{name!r}] lists a value twice.")
    return axis


def _setting(point: dict[str, Any], values: dict[str, Any]) -> Setting:
    values = dict(values)
    method, model = as_method(values.pop("method")), as_model(values.pop("model"))
    rate = values.pop("learning_rate")
    if rate is None:
        rate = model.default_learning_rate
    if not isinstance(rate, numbers.Real) or not float(rate) >= 0:
        raise InputError(f"learning_rate must be a number, 0 or more, not {rate!r}.")
    counts = [_count(name, values.pop(name)) for name in _COUNTS]

    of_method, of_model = _defaults(method), _defaults(model)
    if unknown := values.keys() - of_method.keys() - of_model.keys():
        raise InputError(
            f"Unknown setting {min(unknown)!r}. Method {method.name!r} has {list(of_method)}, "
            f"the model has {list(of_model)}, and training has {['learning_rate', *_COUNTS]}."
        )
    values = {name: _like((of_model | of_method)[name], name, values[name]) for name in values}
    method = method.replace(**{name: values.pop(name) for name in of_method if name in values})
    return Setting(point, method, model.clone(**values), float(rate), *counts)


def _defaults(configurable: Any) -> dict[str, Any]:
    """The fields that a user may set, with their defaults."""
    fields = dataclasses.fields(configurable)
    hidden = ("name", "parent", "outputs", "module")
    return {field.name: field.default for field in fields if field.name not in hidden}


def _like(default: Any, name: str, value: Any) -> Any:
    """`value`, if it is of the same kind as the field's default."""
    if isinstance(default, bool):
        if value not in (True, False):
            raise InputError(f"{name} must be true or false, not {value!r}.")
        return bool(value)
    if isinstance(default, numbers.Real) and not isinstance(value, numbers.Real):
        raise InputError(f"{name} must be a number, not {value!r}.")
    if isinstance(default, int) and not abs(value) < _MOST_COUNT:
        raise InputError(f"{name} must be under the limit, {_MOST_COUNT:,}, not {value!r}.")
    if isinstance(default, int) and float(value).is_integer():
        return int(value)
    if isinstance(default, tuple):
        items = list(itertools.islice(value, _MOST_ITEMS + 1)) if np.iterable(value) else [value]
        if len(items) > _MOST_ITEMS:
            raise InputError(f"{name} has more entries than the limit, {_MOST_ITEMS:,}.")
        return tuple(items)
    return value


def _count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if not isinstance(value, int | float | np.number) or not value >= 1:
        raise InputError(f"{name} must be a whole number, 1 or more, not {value!r}.")
    if value >= _MOST_COUNT:
        raise InputError(f"{name} must be under the limit, {_MOST_COUNT:,}, not {value!r}.")
    if value % 1:
        raise InputError(f"{name} must be a whole number, 1 or more, not {value!r}.")
    return int(float(value))
