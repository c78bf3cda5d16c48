"""Everything about a student but its weights, as versioned JSON."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kdjax.errors import InputError
from kdjax.models import Model
from kdjax.models.catalogue import MODELS, as_model
from kdjax.problem.classes import ClassName
from kdjax.problem.encoder import Scaling

FORMAT = "kdjax-student"
VERSION = 1
KEY = "description"  # what an export calls it

# How the LSTM is computed suits a machine, and the student may be loaded on another.
_UNSAVED_FIELDS = ("name", "parent", "implementation")


class Description(NamedTuple):
    model: Model
    scaling: Scaling
    classes: tuple[ClassName, ...]
    input_shape: tuple[int | None, ...]
    feature_names: tuple[str, ...] | None
    fill: str | None

    @property
    def ragged(self) -> bool:
        return self.input_shape[0] is None


def dumps(student: Description, **more: Any) -> str:
    document = _to_json(student) | more
    return json.dumps(document, indent=1, ensure_ascii=False, default=lambda x: x.tolist())


def _to_json(student: Description) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "model": _describe(student.model),
        "classes": student.classes,
        "input_shape": student.input_shape,
        "feature_names": student.feature_names,
        "fill": student.fill,
        "scaling": student.scaling._asdict(),
    }


def _describe(model: Model) -> dict[str, Any]:
    for kind, model_class in MODELS.items():
        if type(model) is model_class:
            names = [f.name for f in dataclasses.fields(model) if f.name not in _UNSAVED_FIELDS]
            return {"kind": kind, "settings": {name: getattr(model, name) for name in names}}
    return {"kind": "custom", "class": getattr(model, "module_class", type(model)).__name__}


def from_json(document: Any, module: Any, source: Path) -> Description:
    try:
        if (document["format"], document["version"]) != (FORMAT, VERSION):
            raise InputError(
                f"{source} is {document['format']} version {document['version']}, and this kdjax "
                f"reads {FORMAT} version {VERSION}. Upgrade kdjax."
            )
        if (fill := document.get("fill")) not in (None, "interpolate"):
            raise ValueError(f"unknown fill {fill!r}")
        classes, names = tuple(document["classes"]), document["feature_names"]
        return Description(
            _rebuild(document["model"], module, source).sized(len(classes)),
            Scaling(*(np.array(document["scaling"][name], np.float32) for name in Scaling._fields)),
            classes,
            tuple(document["input_shape"]),
            names and tuple(names),
            fill,
        )
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"The description of the student in {source} is damaged: {error!r}."
        ) from None


def _rebuild(model: dict[str, Any], module: Any, source: Path) -> Model:
    if module is not None:
        return as_model(module)
    if model["kind"] == "custom":
        raise InputError(
            f"The student in {source} is your own module, {model['class']}, and code is never "
            "saved. Pass it again: kdjax.load(path, module)."
        )
    settings: dict[str, Any] = {
        k: tuple(v) if isinstance(v, list) else v for k, v in model["settings"].items()
    }
    return MODELS[model["kind"]](**settings)
