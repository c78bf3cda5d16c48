"""An ONNX file as a function of NumPy rows."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kdjax.errors import InputError

_DTYPES = {"float": "float32", "double": "float64", "string": "object"}
_SCORES = ("tensor(float", "tensor(double", "seq(map(")


class Predictor:
    """Runs the file on any number of rows, and returns one of its outputs."""

    def __init__(self, path: Path, output_name: str | None, *, labels: bool):
        try:
            import onnxruntime
        except ImportError:
            raise InputError("An ONNX teacher needs: pip install 'kdjax[onnx]'") from None
        try:
            self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise InputError(f"ONNX Runtime cannot load {path}: {_one_line(error)}") from None
        self._path, self._inputs = path, self._session.get_inputs()
        self._output = self._choose(output_name, labels)
        sizes = [size for given in self._inputs for size in given.shape[:1]]
        self._fixed_batch = next((size for size in sizes if isinstance(size, int)), None)

    @property
    def classes(self) -> list[Any] | None:
        """The class names, if the file is a student that kdjax exported."""
        about = self._session.get_modelmeta()
        if about.producer_name != "kdjax":
            return None
        try:
            return json.loads(about.custom_metadata_map["description"])["classes"]
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{self._path} has lost its class names. Pass classes=.") from None

    def _choose(self, name: str | None, labels: bool) -> str:
        types = {output.name: output.type for output in self._session.get_outputs()}
        if name is not None:
            fitting = [name] if name in types else []
        else:
            fitting = [key for key, kind in types.items() if kind.startswith(_SCORES) != labels]
        if name is None and len(fitting) > 1:
            fitting = [key for key in fitting if key == "probabilities"]
        if len(fitting) != 1:
            raise InputError(f"{self._path} has the outputs {types}. Choose one with output_name=.")
        return fitting[0]

    def __call__(self, rows: Any) -> Any:
        feeds = self._feeds(rows)
        count = len(next(iter(feeds.values())))
        size = self._fixed_batch or count
        # The last row fills out the last batch.
        batches = np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)
        parts = [self._run({name: x[batch] for name, x in feeds.items()}) for batch in batches]
        if isinstance(parts[0], list):  # scikit-learn's converter gives a dict a row
            return pd.DataFrame([row for part in parts for row in part][:count])
        return np.concatenate(parts)[:count]

    def _feeds(self, rows: Any) -> dict[str, np.ndarray]:
        names = [given.name for given in self._inputs]
        if not isinstance(rows, Mapping):
            rows = dict.fromkeys(names[:1], rows)
        if set(rows) != set(names):
            raise InputError(
                f"{self._path} takes the inputs {names}. Pass a preprocess= that returns a dict "
                "of them."
            )
        try:
            return {i.name: np.asarray(rows[i.name], _dtype(i.type)) for i in self._inputs}
        except (TypeError, ValueError) as error:
            raise self._refusal(error) from None

    def _run(self, feeds: dict[str, np.ndarray]) -> Any:
        try:
            return self._session.run([self._output], feeds)[0]
        except Exception as error:
            raise self._refusal(error) from None

    def _refusal(self, error: Exception) -> InputError:
        takes = ", ".join(f"{given.type} of shape {given.shape}" for given in self._inputs)
        return InputError(f"{self._path} takes {takes}, and refused the rows: {_one_line(error)}")


def _dtype(onnx_type: str) -> str:
    element = onnx_type.removeprefix("tensor(").removesuffix(")")
    return _DTYPES.get(element, element)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
