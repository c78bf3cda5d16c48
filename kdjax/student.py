"""A trained model that needs no teacher."""

import copy
import os
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import jax
import numpy as np
from scipy.special import softmax

from kdjax import evaluation
from kdjax.errors import InputError
from kdjax.export import checks, folder, stablehlo, tensors
from kdjax.export.description import Description
from kdjax.export.reading import read
from kdjax.models.base import Variables
from kdjax.models.catalogue import MODELS, ModelLike
from kdjax.models.ensemble import Ensemble
from kdjax.models.trained import Trained
from kdjax.problem.classes import ClassName
from kdjax.problem.dataset import Labels
from kdjax.problem.encoder import Encoder
from kdjax.problem.rows import RawRows, count_rows
from kdjax.teachers.queries import Teachers


def _of_encoder(field: str) -> Any:
    """An attribute of a student that its encoder holds."""

    def change(student: "Student", value: object) -> None:
        student._encoder = student._encoder._replace(**{field: value})  # type: ignore[arg-type]

    return property(lambda student: getattr(student._encoder, field), change)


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
            `mean` and `deviation` and, if the data had outliers, their `limit`. An ensemble's has
            such a scaling for each of its `members`.
    """

    input_shape: tuple[int | None, ...] = _of_encoder("input_shape")
    feature_names: tuple[str, ...] | None = _of_encoder("feature_names")
    fill: str | None = _of_encoder("fill")

    def __init__(
        self,
        trained: Trained,
        *,
        classes: tuple[ClassName, ...],
        input_shape: tuple[int | None, ...],
        feature_names: tuple[str, ...] | None,
        fill: str | None = None,
    ):
        described = Description(trained.model, classes, Encoder(input_shape, feature_names, fill))
        self._hold(described.with_raw_scaling(trained.scaling))
        self.variables = trained.variables

    @classmethod
    def _of(cls, described: Description, variables: Variables) -> Self:
        student = cls.__new__(cls)
        student._hold(described)
        student.variables = variables
        return student

    def _hold(self, described: Description) -> None:
        self.model, self.classes = described.model, described.classes
        self.calibration, self.deferral = described.calibration, described.deferral
        # The runs of a split share these arrays, and `scaling` hands them to the user.
        self._encoder = copy.deepcopy(described.encoder)
        self._scalings = copy.deepcopy(described.scalings)

    def _description(self) -> Description:
        return Description(
            self.model, self.classes, self._encoder, self._scalings, self.calibration, self.deferral
        )

    @property
    def scaling(self) -> Any:
        return self._description().raw_scaling

    @scaling.setter
    def scaling(self, scaling: Any) -> None:
        self._hold(self._description().with_raw_scaling(scaling))

    def __repr__(self) -> str:
        model = type(self.model).__name__
        if isinstance(self.model, Ensemble):
            model = f"{self.model.size} x {type(self.model.member).__name__}"
        return f"Student({model}, input_shape={self.input_shape}, classes={self.classes})"

    def predict_proba(self, x: RawRows) -> np.ndarray:
        """`[rows, classes]`."""
        if not count_rows(x):
            return np.empty((0, len(self.classes)), np.float32)
        return softmax(self._logits(x), axis=1)

    def predict(self, x: RawRows) -> np.ndarray:
        """The likeliest class of each row."""
        return np.asarray(self.classes)[self.predict_proba(x).argmax(1)]

    def evaluate(
        self, x: RawRows, y: Labels | None = None, teachers: Teachers = ()
    ) -> dict[str, Any]:
        """Scores the student on these rows. Each teacher is asked about each row, once.

        Args:
            x: The rows.
            y: A class name for each row. Rows with None or NaN count only for agreement. A class
                that the student does not have counts as wrong, and is left out of the log loss.
            teachers: Any teachers of the student's classes, as `fit` takes them.

        Returns:
            With labels: "accuracy", "balanced_accuracy", "macro_f1", "log_loss", the expected
            "calibration_error" over 15 equal bins of confidence (Guo et al., 2017), and the
            "recall" of each class, which is NaN if it has no row.

            With teachers: "teacher_agreement", by name, is the share of the rows that a teacher
            answered on which the student, held to that teacher's classes, picks as it does.
            "agreement" is that share over all teachers' answers.
        """
        return evaluation.evaluate(self._logits, self.classes, x, y, teachers)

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
            writer.write(draft, described, self.variables)
            warnings.simplefilter("ignore", UserWarning)  # The trial rows have unseen values.
            if writer is tensors:
                own = described.members[0].model
                module = None if type(own) in MODELS.values() else own
                exported = load(draft, module).predict_proba(rows)
            else:
                exported = writer.run(draft, described, rows, inputs)
            checks.check_same(exported, self.predict_proba(rows))

    def _logits(self, x: RawRows) -> np.ndarray:
        return self._description().logits(self.variables, x)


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
    """Reads a student's folder or safetensors file, or the best student in a sweep's folder.

    Nothing in it is unpickled or run. A student that was made from your own `module`, Linen or
    NNX, needs it again.
    """
    return Student._of(*read(Path(path), module))
