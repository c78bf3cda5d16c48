"""Calibrates a student, and finds the rows that it should defer, from rows that it has not seen."""

import numbers
import zlib

import jax
import numpy as np

from kdjax.errors import InputError, option, warn
from kdjax.export.description import Description
from kdjax.models.base import Variables
from kdjax.models.calibration import Calibration, fit_calibration
from kdjax.models.deferral import Deferral, fit_deferral, rows_needed
from kdjax.problem import scaling as scalings
from kdjax.problem.classes import UNLABELLED, Classes, ClassName, as_labels, distinct, some
from kdjax.problem.dataset import Labels
from kdjax.problem.rows import RawRows, Rows, check_index, count_rows, index_of
from kdjax.teachers.answers import Answers
from kdjax.teachers.digests import digests
from kdjax.teachers.queries import Queries, Teachers


def calibration(student: Description, variables: Variables, x: RawRows, y: Labels) -> Calibration:
    """For the model's own logits, whatever calibration the student has now."""
    own = student.classes
    labels = _labels(own, x, y, foreign="are left out")
    used = (labels != UNLABELLED) & (labels < len(own))
    if len(present := set(labels[used])) < 2:
        raise InputError("Calibrating needs labelled rows of two or more of the student's classes.")
    if absent := [name for index, name in enumerate(own) if index not in present]:
        warn(f"No row is labelled {some(absent)}, so only the other classes can get a bias.")
    logits = _held_out_logits(student._replace(calibration=None), variables, x)
    return fit_calibration(logits[used], labels[used])._replace(rows_checksum=_checksum(x))


def deferral(
    student: Description,
    variables: Variables,
    x: RawRows,
    y: Labels | None,
    teachers: Teachers,
    agreement: float,
    confidence: float,
) -> Deferral:
    """Whatever can be refused is refused before a teacher is asked."""
    for name, rate in {"agreement": agreement, "confidence": confidence}.items():
        if not (isinstance(rate, numbers.Real) and 0 < rate < 1):
            raise InputError(
                f"{option(f'{name}=')} must be between 0 and 1, such as 0.95, and not {rate!r}."
            )
    agreement, confidence = float(agreement), float(confidence)

    def check_enough(rows: int, which: str) -> None:
        if rows < (needed := rows_needed(agreement, confidence)):
            raise InputError(
                f"To promise {100 * agreement:g}% agreement with {100 * confidence:g}% confidence "
                f"takes at least {needed:,} rows, and there are {rows:,}{which}. With "
                f"{20 * needed:,} or more, the student defers little more than it must."
            )

    queries = Queries(teachers, x)
    if bool(queries.teachers) == (y is not None):
        raise InputError("The student needs one thing to agree with: give teachers or labels.")
    check_enough(count_rows(x), "")
    logits = _held_out_logits(student, variables, x)
    _warn_if_calibrated_on(x, student.calibration)

    if y is None:
        truth = _verdicts(queries.about(x, _shared_classes(student.classes, queries)))
    else:
        truth = _labels(student.classes, x, y, foreign="count as wrong")
    judged, which = truth != UNLABELLED, "answer" if y is None else "label"
    check_enough(int(judged.sum()), f" with {'an' if y is None else 'a'} {which}")
    if not judged.all():
        warn(
            f"{(~judged).sum():,} of the rows have no {which}, and are left out. The promise is "
            "for rows like the others."
        )
    wrong = logits.argmax(1) != truth
    return fit_deferral(logits[judged], wrong[judged], agreement, confidence)


def _labels(own: tuple[ClassName, ...], x: RawRows, y: Labels, foreign: str) -> np.ndarray:
    """As indices. Classes that the student lacks follow its `own`, and their rows are `foreign`."""
    names = as_labels(y, count_rows(x))
    check_index(index_of(y), x, "y")
    labelled = distinct(names)
    if unseen := Classes((), labelled, own).unknown(labelled):
        warn(f"The student has no class {some(unseen)}, only {some(own)}. Those rows {foreign}.")
    return Classes((), labelled, (*own, *unseen)).encode(names, "y")


def _shared_classes(own: tuple[ClassName, ...], queries: Queries) -> Classes:
    """The student's, if the teachers all choose among the same ones of them."""
    taught = [name for known in queries.taught.values() for name in known]
    classes = Classes(taught, (), own)
    if unknown := classes.unknown(taught):
        raise InputError(
            f"A teacher has the class {some(unknown)}, and the student only {some(own)}. Correct "
            "the teacher's classes."
        )
    first, *others = (set(classes.indices(known or own, "")) for known in queries.taught.values())
    if any(known != first for known in others):
        raise InputError(
            "The teachers know different classes, so they have no one answer to agree with. Give "
            "labels, or one teacher that answers as a deferred row would be answered."
        )
    if lacking := [name for index, name in enumerate(own) if index not in first]:
        warn(f"No teacher knows the class {some(lacking)}, so to pick it counts as disagreeing.")
    return classes


def _verdicts(answers: Answers) -> np.ndarray:
    """The class that every teacher picks, or one that no student has if there is none.

    A tie has none either, so the promise holds however a teacher breaks its ties.
    """
    is_top = np.any([probs == probs.max(1, keepdims=True) for probs in answers.own()], axis=0)
    picks = np.array(answers.columns[0])[is_top.argmax(1)]
    verdicts = np.where(is_top.sum(1) == 1, picks, answers.num_classes)
    return np.where(answers.answered.all(1), verdicts, UNLABELLED)


def _held_out_logits(student: Description, variables: Variables, x: RawRows) -> np.ndarray:
    rows = student.read(x)
    if _was_fitted_to(rows, student.encoder.scaling):
        warn(
            "These are the rows that the student trained on, where it is right more often than "
            "it will be on new ones, so the result will not hold. Use rows that it has not seen."
        )
    return student.logits_of_read(variables, rows)


def _was_fitted_to(rows: Rows, scaling: scalings.Scaling) -> bool:
    """A student keeps none of its rows, but no others would give the very same scaling."""
    if isinstance(scaling, scalings.TableScaling):
        values = rows.values[:, : len(scaling.medians)]
        rows, scaling = Rows(np.where(np.isnan(values), scaling.medians, values)), scaling.numbers
    if isinstance(scaling, scalings.Integers) or not rows.values.shape[1]:
        return False
    index = np.arange(len(rows.values))
    if isinstance(scaling, scalings.Ranks):
        again: scalings.Scaling = scalings.fit_ranks(rows, index, scaling.widths.shape[1])
    else:
        again = scalings.fit_scaling(rows, index, per_feature=len(scaling.mean) > 1)
    return type(again) is type(scaling) and jax.tree.all(
        jax.tree.map(np.array_equal, again, scaling)
    )


def _warn_if_calibrated_on(x: RawRows, fitted: Calibration | None) -> None:
    """A temperature alone changes neither the picks nor the order of the margins."""
    if fitted is not None and any(fitted.biases) and fitted.rows_checksum == _checksum(x):
        warn(
            "The student's biases were fitted to these rows, so they flatter it a little, and the "
            "promise is no longer exact. Calibrate it on other rows."
        )


def _checksum(x: RawRows) -> int:
    """Of the rows, in any order."""
    return zlib.crc32(np.sort(digests(x, np.arange(count_rows(x)))).tobytes())
