"""A student as one safetensors file: its arrays by name, and its description in the header."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from kdjax.errors import InputError
from kdjax.export import description


def write(path: Path, student: description.Description, variables: Any) -> None:
    # safetensors writes an array's memory as it lies, which scrambles any other order.
    arrays = {
        _name(keys): np.asarray(leaf, order="C")
        for keys, leaf in jax.tree.leaves_with_path(variables)
    }
    # `save_file` would leave a file that only its owner can read.
    path.write_bytes(safetensors.numpy.save(arrays, {description.KEY: description.dumps(student)}))


def read_description(path: Path) -> Any:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return json.loads((file.metadata() or {})[description.KEY])
    except (OSError, KeyError, ValueError, safetensors.SafetensorError):
        raise InputError(
            f"{path} is not a saved student, or is damaged. Give a student's folder, or a "
            "safetensors file that kdjax exported."
        ) from None


def read_variables(path: Path, shapes: Any) -> Any:
    arrays = safetensors.numpy.load_file(path)
    found = {name: array.shape for name, array in arrays.items()}
    needed = {_name(keys): leaf.shape for keys, leaf in jax.tree.leaves_with_path(shapes)}
    if differing := found.items() ^ needed.items():
        raise InputError(f"The weights in {path} do not fit the model, at {min(differing)[0]}.")
    return jax.tree.map_with_path(lambda keys, _: arrays[_name(keys)], shapes)


def _name(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")
