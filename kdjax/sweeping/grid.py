"""From a grid and keywords to the settings of each run."""

import dataclasses
import functools
import itertools
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kdjax.errors import InputError
from kdjax.methods import Method, as_method
from kdjax.models import Model
from kdjax.models.auto import Choice, choose
from kdjax.models.catalogue import ModelLike, as_model, default_model
from kdjax.problem.dataset import Dataset
from kdjax.training.optimizer import Training

MOST_RUNS = 1_000_000
_MOST_COUNT = 2**31
_MOST_ITEMS = 10_000
_RATES = ("learning_rate", "weight_decay", "warmup")


class Setting(NamedTuple):
    """One point of a grid. `point` holds its values as the user wrote them."""

    point: dict[str, Any]
    method: Method
    model: Model
    training: Training


def expand(
    grid: Mapping[str, Iterable[Any]],
    fixed: dict[str, Any],
    dataset: Dataset,
    *,
    ready_optimizer: bool = False,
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
    choice = _chooser(dataset)
    settings = [_setting(point, fixed | point, choice, ready_optimizer) for point in points]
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


def has_field(name: str, grid: Mapping[str, Iterable[Any]], fixed: dict[str, Any]) -> bool:
    """Whether the user's method or model has a setting `name`, which then is what `name=` means."""
    given = [value for kind in ("method", "model") for value in (fixed[kind], *_listed(grid, kind))]
    return any(isinstance(value, Method | Model) and name in _defaults(value) for value in given)


def _listed(grid: Mapping[str, Iterable[Any]], name: str) -> Sequence[Any]:
    return values if isinstance(values := grid.get(name), Sequence) else ()


def _chooser(dataset: Dataset) -> Callable[[ModelLike | None], Choice]:
    """From the argument `model` to a model and its training defaults. "auto" looks only once."""
    auto = functools.cache(lambda: choose(dataset.encoder, dataset.rows, dataset.training_rows))

    def choice(model: ModelLike | None) -> Choice:
        if isinstance(model, str) and model.lower() == "auto":
            return auto()
        return as_model(default_model(dataset.encoder.input_shape) if model is None else model), {}

    return choice


def _setting(
    point: dict[str, Any],
    values: dict[str, Any],
    choice: Callable[[ModelLike | None], Choice],
    ready_optimizer: bool,
) -> Setting:
    values = {
        name: v for name, v in values.items() if v is not None or name not in Training._fields
    }
    method, (model, suggested) = as_method(values.pop("method")), choice(values.pop("model"))
    of_method, of_model = _defaults(method), _defaults(model)

    # A user's own method or model keeps a setting that has one of these two names.
    theirs = {"weight_decay", "warmup"} & (of_method.keys() | of_model.keys())
    given = {n: values.pop(n) for n in Training._fields if n in values and n not in theirs}
    given = {name: (_rate if name in _RATES else _count)(name, v) for name, v in given.items()}
    if ready_optimizer and (given.get("weight_decay") or given.get("warmup")):
        raise InputError(
            "A ready optimizer is used as it is, so it takes no weight_decay or warmup. Pass a "
            "function of the learning rate, such as optax.adam."
        )
    # The shorter of two budgets wins, so a suggested one must not cut the user's short.
    dropped = {"epochs", "steps"} if given.keys() & {"epochs", "steps"} else set()
    dropped |= {"weight_decay", "warmup"} if ready_optimizer else set()
    given = {name: v for name, v in suggested.items() if name not in dropped} | given
    training = Training(model.default_learning_rate)._replace(**given)

    if unknown := values.keys() - of_method.keys() - of_model.keys():
        raise InputError(
            f"Unknown setting {min(unknown)!r}. Method {method.name!r} has {list(of_method)}, "
            f"the model has {list(of_model)}, and training has {list(Training._fields)}. "
            f"The model is {getattr(model, 'module_class', type(model)).__name__}."
        )
    values = {name: _like((of_model | of_method)[name], name, values[name]) for name in values}
    method = method.replace(**{name: values.pop(name) for name in of_method if name in values})
    return Setting(point, method, model.clone(**values), training)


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


def _rate(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise InputError(f"{name} must be a number, 0 or more, not {value!r}.")
    if name == "warmup" and float(value) > 1:
        raise InputError(f"warmup is a share of the steps, from 0 to 1, not {value!r}.")
    return float(value)


def _count(name: str, value: Any) -> int:
    if not isinstance(value, int | float | np.number) or not value >= 1:
        raise InputError(f"{name} must be a whole number, 1 or more, not {value!r}.")
    if value >= _MOST_COUNT:
        raise InputError(f"{name} must be under the limit, {_MOST_COUNT:,}, not {value!r}.")
    if value % 1:
        raise InputError(f"{name} must be a whole number, 1 or more, not {value!r}.")
    return int(float(value))
