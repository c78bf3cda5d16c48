"""From a grid and keywords to the settings of each run."""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from kdjax.augment import Pipeline
from kdjax.errors import InputError, warn
from kdjax.methods import Method, as_method
from kdjax.models import Model
from kdjax.models.auto import Choice, choose
from kdjax.models.catalogue import ModelLike, as_model, default_model
from kdjax.models.custom import Custom
from kdjax.problem.dataset import Dataset
from kdjax.sweeping import fields, transforms
from kdjax.training.optimizer import Training

MOST_RUNS = 1_000_000
_RATES = ("learning_rate", "weight_decay", "warmup")
_KINDS = ("method", "model")

GridLike: TypeAlias = Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Iterable[Any]]]
Chooser: TypeAlias = Callable[[ModelLike | None, Method], Choice]
Value = TypeVar("Value")


class Setting(NamedTuple):
    """One point of a grid. `point` has its value in each column that the grid gives the table."""

    point: dict[str, Any]
    method: Method
    model: Model
    training: Training
    pipeline: Pipeline | None = None

    @property
    def values(self) -> dict[str, Any]:
        """Every setting that it has, by name."""
        own = fields.values(self.model) | fields.values(self.method) | self.training._asdict()
        return (self.pipeline.numbers if self.pipeline else {}) | own


class Grid:
    """The `points` to try, from one grid or a list of them, on top of the `fixed` settings."""

    def __init__(self, grid: GridLike | None, fixed: Mapping[str, Any]):
        listed = isinstance(grid, list | tuple) and len(grid) > 0
        grids: Any = grid if listed else [grid or {}]
        if not all(isinstance(one, Mapping) for one in grids):
            raise InputError("grid must be a dict from settings to lists, or a list of such dicts.")
        axes = [{name: _axis(name, values) for name, values in one.items()} for one in grids]
        check_size(sum(math.prod(map(len, one.values())) for one in axes))
        self.fixed = dict(fixed)
        self.points = [
            dict(zip(one, values, strict=True))
            for one in axes
            for values in itertools.product(*one.values())
        ]
        if len(axes) > 1:  # Grids may overlap, and then train their common points once.
            by_text = {repr(sorted(point.items())): point for point in self.points}
            self.points = list(by_text.values())
        self._names = list(dict.fromkeys(name for one in axes for name in one))

    def unless_field(self, name: str, value: Value | None) -> Value | None:
        """The argument `name` of `sweep`, or None if the user's method or model takes it instead.

        Such a setting is older than the argument, so it keeps the name.
        """
        if value is None:
            return None
        owners = [_owner(name, self.fixed | point) for point in self.points]
        if not any(owners):
            return value
        if not all(owners):
            warn(
                f"{name}= sets the field of that name in {next(filter(None, owners))}, so kdjax's "
                f"own {name}= is off in every run, even where there is no such field. Rename the "
                "field to have both."
            )
        self.fixed[name] = value
        return None

    @property
    def reads_lengths(self) -> bool:
        """Whether the one `model=` is known, before the rows are, to read sequences."""
        if self.fixed["model"] in (None, "auto"):
            return False
        model, given = as_model(self.fixed["model"]), self.fixed | self.points[0]
        if isinstance(model, Custom):  # An NNX module may not be made without its settings.
            own = {
                n: fields.like(d, n, given[n]) for n, d in _required(model).items() if n in given
            }
            model = fields.with_values(model, own)
        return model.reads_lengths

    def expand(
        self,
        dataset: Dataset,
        *,
        ready_optimizer: bool = False,
        queries: int = 0,
        augment: transforms.Checked | None = None,
    ) -> list[Setting]:
        """Every point that its method allows. `queries` beyond the rows will invent more."""
        fixed, choice = self.fixed, _chooser(dataset, queries)
        if ready_optimizer and "learning_rate" in self._names:
            raise InputError(
                "A ready optimizer has its own rate. To sweep it, pass optax.adam, say."
            )
        if ready_optimizer and fixed["learning_rate"] is not None:
            warn("learning_rate= is not used: a ready optimizer has its own.")
        everywhere = (n for n in self._names if all(n in point for point in self.points))
        if both := [n for n in everywhere if n not in _KINDS and fixed.get(n) is not None]:
            warn(f"{both[0]}= is not used, since the grid has its own values.")
        if fixed["model"] is None and dataset.encoder.is_table:
            fixed = fixed | {"model": "auto"}
        pipelines = transforms.pipelines(augment, dataset)
        settings = [
            _setting(point, fixed | point, choice, pipelines, ready_optimizer)
            for point in self.points
        ]
        # A fixed setting goes to the methods and models that have it, and one of them must.
        for name in fixed.keys() - set(_KINDS):
            if not any(name in setting.values for setting in settings):
                raise _unknown(name, settings[0])
        return self._with_columns(_allowed(settings))

    def _with_columns(self, settings: Sequence[Setting]) -> list[Setting]:
        """Gives every setting the grid's columns, and those in which its objects differ."""
        names = list(self._names)
        for kind in _KINDS:
            objects = [
                s.point[kind] for s in settings if not isinstance(s.point.get(kind, ""), str)
            ]
            found = [fields.values(getattr(s, kind)) for s in settings] if objects else []
            for name in dict.fromkeys(name for one in found for name in one):
                if len({repr(one[name]) for one in found if name in one}) > 1:
                    names += [] if name in (*names, "seed", "split") else [name]

        def columns(setting: Setting) -> dict[str, Any]:
            point = setting.point
            if list(point) != names:
                model = self.fixed["model"] or _name(setting.model)
                known = setting.values | {"method": setting.method.name, "model": model}
                point = {name: point.get(name, known.get(name)) for name in names}
            # An object would show the values that the grid or a keyword has since replaced.
            objects = (kind for kind in _KINDS if not isinstance(point.get(kind, ""), str))
            given = setting.point.keys() | {n for n, v in self.fixed.items() if v is not None}
            changed = (
                kind for kind in objects if given & fields.defaults(getattr(setting, kind)).keys()
            )
            return point | {kind: _name(getattr(setting, kind)) for kind in changed}

        return [setting._replace(point=columns(setting)) for setting in settings]


def _owner(field: str, values: Mapping[str, Any]) -> str | None:
    """The class of the method or model among `values` that has the field, if one has."""
    for one in map(values.get, _KINDS):
        if isinstance(one, Method | Model) and field in fields.defaults(one):
            return type(one).__name__
    return None


def _name(one: Method | Model) -> str:
    if isinstance(one, Method):
        return one.name
    return one.module_class.__name__ if isinstance(one, Custom) else type(one).__name__.lower()


def _required(model: Model) -> dict[str, Any]:
    return {n: d for n, d in fields.defaults(model).items() if d is dataclasses.MISSING}


def _allowed(settings: Sequence[Setting]) -> list[Setting]:
    allowed = [setting for setting in settings if not setting.method.rules_out()]
    if len(allowed) < len(settings):
        first = next(setting for setting in settings if setting.method.rules_out())
        reason = first.method.rules_out()
        if not allowed:
            raise InputError(f"Invalid settings, {first.method}: {reason}.")
        warn(
            f"Skipped {len(settings) - len(allowed)} of {len(settings)} grid points, such as "
            f"{first.point}: {reason}."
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


def _chooser(dataset: Dataset, queries: int) -> Chooser:
    """From the argument `model` to a model and its training defaults. "auto" looks only once."""
    train = dataset.training_rows
    auto = functools.cache(functools.partial(choose, dataset.encoder, dataset.rows, train))

    def choice(model: ModelLike | None, method: Method) -> Choice:
        if isinstance(model, str) and model.lower() == "auto":
            return auto(max(0, queries - len(train)) * method.learns_from_answers_alone)
        return as_model(default_model(dataset.encoder.input_shape) if model is None else model), {}

    return choice


def _setting(
    point: dict[str, Any],
    values: dict[str, Any],
    choice: Chooser,
    pipelines: Callable[[Model], Pipeline | None],
    ready_optimizer: bool,
) -> Setting:
    values = {
        name: v for name, v in values.items() if v is not None or name not in Training._fields
    }
    method = as_method(values.pop("method"))
    model, suggested = choice(values.pop("model"), method)
    of_method, of_model = fields.defaults(method), fields.defaults(model)

    # A user's own method or model keeps a setting that has one of these two names.
    older = of_method.keys() | (() if isinstance(model, Custom) else of_model.keys())
    theirs = {"weight_decay", "warmup"} & older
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

    known = of_model | of_method
    if pipeline := pipelines(model):
        if both := pipeline.numbers.keys() & known.keys() & values.keys():
            raise InputError(f"{min(both)} names a number of augment=, and another setting too.")
        own = {name: values.pop(name) for name in pipeline.numbers if name in values}
        pipeline = transforms.with_numbers(pipeline, own)
    if unknown := (point.keys() & values.keys()) - known.keys():
        raise _unknown(min(unknown), Setting(point, method, model, training, pipeline))
    values = {
        name: fields.like(known[name], name, v) for name, v in values.items() if name in known
    }
    method = method.replace(**{name: values.pop(name) for name in of_method if name in values})
    return Setting(point, method, fields.with_values(model, values), training, pipeline)


def _unknown(name: str, setting: Setting) -> InputError:
    method, model = setting.method, setting.model
    hint = " To give each its own settings, make grid a list of grids."
    return InputError(
        f"Unknown setting {name!r}. Method {method.name!r} has {list(fields.defaults(method))}, "
        f"the model has {list(fields.defaults(model))}, and training has {list(Training._fields)}. "
        f"The model is {getattr(model, 'module_class', type(model)).__name__}."
        + (f" The transforms have {list(setting.pipeline.numbers)}." if setting.pipeline else "")
        + (hint if setting.point.keys() & _KINDS else "")
    )


def _rate(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise InputError(f"{name} must be a number, 0 or more, not {value!r}.")
    if name == "warmup" and float(value) > 1:
        raise InputError(f"warmup is a share of the steps, from 0 to 1, not {value!r}.")
    return float(value)


def _count(name: str, value: Any) -> int:
    if not isinstance(value, int | float | np.number) or not value >= 1:
        raise InputError(f"{name} must be a whole number, 1 or more, not {value!r}.")
    if value >= fields.MOST_COUNT:
        raise InputError(f"{name} must be under the limit, {fields.MOST_COUNT:,}, not {value!r}.")
    if float(value) % 1:
        raise InputError(f"{name} must be a whole number, 1 or more, not {value!r}.")
    return int(float(value))
