"""A trained model that needs no teacher."""

import os
import warnings
from pathlib import Path
from types import ModuleType

import jax
import numpy as np
from scipy.special import softmax

from kdjax.errors import InputError
from kdjax.export import checks, description, folder, stablehlo, tensors
from kdjax.models.base import Variables
from kdjax.models.catalogue import MODELS, ModelLike
from kdjax.models.trained import Trained
from kdjax.problem.classes import ClassName
from kdjax.problem.encoder import Encoder
from kdjax.problem.rows import RawRows, count_rows


class Student:
    """A classifier of raw rows. `fit`, `sweep` and `load` make one.

    Attributes:
        classes: The class of each column of `predict_proba`.
        input_shape: A row's shape. Its first size is None if sequences may have any length.
        feature_names: If it was trained on a DataFrame, the columns that it reads, by name.
        fill: "interpolate" if it closes gaps (NaN) in sequences, and otherwise None.
        model: The Flax module. `model.apply(variables, scaling(x)).logits` is the whole student.
        variables: Its parameters and batch statistics, as NumPy arrays.
        scaling: Takes rows to the model's input. Where it standardises numbers, it has their
            `mean` and `deviation` and, if the data had outliers, their `limit`.
    """

    def __init__(
        self,
        trained: Trained,
        *,
        classes: tuple[ClassName, ...],
        input_shape: tuple[int | None, ...],
        feature_names: tuple[str, ...] | None,
        fill: str | None = None,
    ):
        self.model, self.variables, self.scaling = trained.model, trained.variables, trained.scaling
        self.classes, self.input_shape, self.feature_names = classes, input_shape, feature_names
        self.fill = fill

    def __repr__(self) -> str:
        model = type(self.model).__name__
        return f"Student({model}, input_shape={self.input_shape}, classes={self.classes})"

    def predict_proba(self, x: RawRows) -> np.ndarray:
        """`[rows, classes]`."""
        if not count_rows(x):
            return np.empty((0, len(self.classes)), np.float32)
        encoder = self._encoder()
        rows = encoder.read(x)
        encoder.check_shape(rows, any_length=self.model.reads_lengths)
        return softmax(Trained(self.model, self.variables, encoder.scaling).logits(*rows), axis=1)

    def predict(self, x: RawRows) -> np.ndarray:
        """The likeliest class of each row."""
        return np.asarray(self.classes)[self.predict_proba(x).argmax(1)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder. A student already there is replaced whole or not at all.

        Of several hosts, only the first writes.
        """
        if jax.process_index() == 0:
            folder.write(Path(path), self._description(), self.variables)

    def export(self, path: str | os.PathLike[str], format: str) -> None:
        """Writes one file that runs without kdjax, with the input scaling and the class names.

        The file takes the place of `path` only once it has been run, and has given the student's
        probabilities to within 1e-4.

        Args:
            path: The file to write.
            format: "safetensors", which `load` also reads; "stablehlo"; or, for the built-in
                models but the ResNet, "onnx".
        """
        writer, described = _writer(format), self._description()
        rows, inputs = described.encoder.trial_rows()
        with checks.draft_of(Path(path)) as draft, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "x has (unseen|missing)")  # The trial rows do.
            writer.write(draft, described, self.variables)
            if writer is tensors:
                module = None if type(self.model) in MODELS.values() else self.model
                exported = load(draft, module).predict_proba(rows)
            else:
                exported = writer.run(draft, described, rows, inputs)
            checks.check_same(exported, self.predict_proba(rows))

    def _description(self) -> description.Description:
        return description.Description(self.model, self.classes, self._encoder())

    def _encoder(self) -> Encoder:
        encoder = Encoder(self.input_shape, self.feature_names, self.fill)
        return encoder.with_raw_scaling(self.scaling)


def _writer(format: str) -> ModuleType:
    if format == "safetensors":
        return tensors
    if format == "stablehlo":
        return stablehlo
    if format != "onnx":
        raise InputError(f"Unknown format {format!r}. Use safetensors, stablehlo or onnx.")
    try:
        from kdjax.export import onnx_file
    except ImportError as error:
        raise InputError(f"ONNX export needs {error.name}: pip install 'kdjax[onnx]'.") from error
    return onnx_file


def load(path: str | os.PathLike[str], module: ModelLike | None = None) -> Student:
    """Reads a student's folder or safetensors file. Nothing in it is unpickled or run.

    A student that was made from your own `module`, Linen or NNX, needs it again.
    """
    path = Path(path)
    document = (tensors if path.is_file() else folder).read_description(path)
    saved = description.from_json(document, module, source=path)
    row = jax.ShapeDtypeStruct((1, *saved.encoder.model_shape()), saved.encoder.dtype)
    target = jax.eval_shape(lambda x: saved.model.init(jax.random.key(0), x), row)
    if path.is_file():
        variables = tensors.read_variables(path, target)
    else:
        variables = folder.read_variables(path, document, target)
    return described_student(saved, variables)


def described_student(described: description.Description, variables: Variables) -> Student:
    model, classes, encoder = described
    return Student(
        Trained(model, variables, encoder.raw_scaling),  # type: ignore[arg-type]
        classes=classes,
        input_shape=encoder.input_shape,
        feature_names=encoder.feature_names,
        fill=encoder.fill,
    )
