"""Everything about a student but its weights, as versioned JSON."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

from kdjax.errors import InputError
from kdjax.models import Model
from kdjax.models.catalogue import MODELS, as_model
from kdjax.problem.classes import ClassName
from kdjax.problem.encoder import Encoder

FORMAT = "kdjax-student"
VERSION = 2
KEY = "description"  # what an export calls it

# How the LSTM is computed suits a machine, and the student may be loaded on another.
_UNSAVED_FIELDS = ("name", "parent", "implementation")


class Description(NamedTuple):
    model: Model
    classes: tuple[ClassName, ...]
    encoder: Encoder


def dumps(student: Description, **more: Any) -> str:
    document = _to_json(student) | more
    return json.dumps(document, indent=1, ensure_ascii=False, default=lambda x: x.tolist())


def _to_json(student: Description) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "model": _describe(student.model),
        "classes": student.classes,
        **student.encoder.to_json(),
    }


def _describe(model: Model) -> dict[str, Any]:
    for kind, model_class in MODELS.items():
        if type(model) is model_class:
            names = [f.name for f in dataclasses.fields(model) if f.name not in _UNSAVED_FIELDS]
            return {"kind": kind, "settings": {name: getattr(model, name) for name in names}}
    return {"kind": "custom", "class": getattr(model, "module_class", type(model)).__name__}


def from_json(document: Any, module: Any, source: Path) -> Description:
    try:
        # Version 2 only added fields, so version 1 needs no migration.
        if (document["format"], document["version"]) not in ((FORMAT, 1), (FORMAT, VERSION)):
            raise InputError(
                f"{source} is {document['format']} version {document['version']}, and this kdjax "
                f"reads {FORMAT} up to version {VERSION}. Upgrade kdjax."
            )
        classes = tuple(document["classes"])
        model = _rebuild(document["model"], module, source).sized(len(classes))
        return Description(model, classes, Encoder.from_json(document))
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
