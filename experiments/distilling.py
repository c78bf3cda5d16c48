"""What distilling buys: a teacher and its students, by accuracy, size and rows a second.

Each student is trained by `kdjax fit`, from a file of rows and the teacher's answers.
"""

import argparse
import contextlib
import hashlib
import io
import re
import tempfile
import timeit
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import onnxruntime
import pandas as pd
from sklearn.metrics import log_loss

import kdjax
from experiments import cells, pages
from experiments.hardware import describe
from kdjax import cli

PLAIN = "--method hinton --set temperature=1"
SEEDS = 3


class Teacher(NamedTuple):
    """`stored` is its file: ONNX if it has `weights`, and otherwise a pickle."""

    name: str
    predict_proba: Callable[[pd.DataFrame], np.ndarray]
    classes: np.ndarray
    stored: bytes
    weights: int | None = None


class Task(NamedTuple):
    """`file` holds the training rows as `kdjax fit` gets them, and `flags` say how to read it.

    `students` has the further flags of each student, by its name in the table.
    """

    name: str
    file: bytes
    flags: str
    teacher: Teacher
    students: Mapping[str, str]
    train: pd.DataFrame
    test: pd.DataFrame
    test_labels: np.ndarray


def measure(tasks: Sequence[Task], name: str, options: argparse.Namespace) -> None:
    """Writes `name`.csv, or for the part "speed" `name`-speed.csv, and then the docs' table."""
    warnings.filterwarnings("ignore", "x has (unseen|missing)|.* has no labels")
    if options.part != "speed":
        runs = pd.concat(_accuracy(task, 1 if options.quick else SEEDS) for task in tasks)
        runs.to_csv(options.results / f"{name}.csv", index=False, float_format="%.6g")
    if options.part == "speed" or options.quick:
        rates = pd.concat(map(_speed, tasks))
        rates.to_csv(options.results / f"{name}-speed.csv", index=False, float_format="%.0f")
    publish(_table(options.results), options.docs / "students.md", "distilling")


def publish(text: str, page: Path, mark: str) -> None:
    """Prints `text` and, if the page is there, puts it between the page's two marks."""
    print(text)
    if page.exists():
        marked = re.compile(f"(?<=<!-- {mark} -->\n).*?(?=<!-- end -->)", re.DOTALL)
        content = marked.sub(lambda _: f"{text}\n", page.read_text(encoding="utf-8"), count=1)
        page.write_text(content, encoding="utf-8")


def models_version() -> str:
    """Part of a recipe, since `model="auto"` may change from one release to the next."""
    folder = Path(kdjax.models.__file__).parent
    names = ("auto", "conv1d", "tabular", "../problem/kinds")
    sources = ((folder / f"{name}.py").read_bytes() for name in names)
    return hashlib.sha256(b"".join(sources)).hexdigest()


def count_weights(student: kdjax.Student) -> int:
    """The running statistics of batch normalisation count too."""
    return sum(array.size for array in jax.tree.leaves(student.variables))


def exported(student: kdjax.Student) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        student.export(path := Path(folder, "student.onnx"), "onnx")
        return path.read_bytes()


def spread(values: pd.Series, digits: int) -> str:
    deviation = f" ± {values.std():.{digits}f}" if len(values) > 1 else ""
    return f"{values.mean():.{digits}f}{deviation}"


def _distil(task: Task, flags: str, seed: int) -> kdjax.Student:
    def train() -> kdjax.Student:
        answers = pd.DataFrame(task.teacher.predict_proba(task.train), columns=task.teacher.classes)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            Path("rows.csv").write_bytes(task.file)
            answers.to_csv("answers.csv", index=False)
            line = f"fit rows.csv --teacher answers.csv {task.flags} {flags} --seed {seed} --out s"
            with contextlib.redirect_stdout(io.StringIO()):
                if cli.main(line.split()):
                    raise kdjax.InputError(f"kdjax {line} failed.")
            return kdjax.load("s")

    return cells.student(f"{task.name} {flags} {seed}", _recipe(task, flags), train)


def _recipe(task: Task, flags: str) -> tuple[object, ...]:
    method = "" if PLAIN in flags else cells.version(kdjax.methods.Auto())
    return len(task.train), task.teacher.name, method, models_version()


def in_onnx(model: bytes, x: pd.DataFrame) -> Callable[[], np.ndarray]:
    """Predicts `x` in ONNX Runtime, from its columns as arrays."""
    session = onnxruntime.InferenceSession(model)
    is_text = {value.name: "string" in value.type for value in session.get_inputs()}
    if list(is_text) == ["x"]:
        inputs = {"x": np.ascontiguousarray(x, np.float32)}
    else:
        inputs = {
            name: x[name].fillna("").to_numpy(object) if text else x[name].to_numpy(float)
            for name, text in is_text.items()
        }
    return lambda: session.run(["probabilities"], inputs)[0]


def _spoiled(x: pd.DataFrame) -> pd.DataFrame:
    """A raw table with a tenth of each column missing and, in text, another tenth unseen."""
    draws = np.random.default_rng(0).random(x.shape)
    is_text = np.array([dtype.kind not in "iuf" for dtype in x.dtypes])
    return x.mask(draws < 0.1).mask((draws > 0.9) & is_text, "never seen") if is_text.any() else x


def _scores(task: Task, probs: np.ndarray) -> dict[str, float]:
    probs, classes = probs / probs.sum(1, keepdims=True, dtype=float), task.teacher.classes
    return {
        "accuracy": float(np.mean(classes[probs.argmax(1)] == task.test_labels)),
        "log_loss": log_loss(task.test_labels, probs, labels=classes),
    }


def _score_student(task: Task, flags: str, seed: int) -> pd.DataFrame:
    student, hard = _distil(task, flags, seed), _spoiled(task.test)
    model = exported(student)
    row = _scores(task, student.predict_proba(task.test)) | {
        "weights": count_weights(student),
        "bytes": len(model),
        "onnx_difference": abs(in_onnx(model, hard)() - student.predict_proba(hard)).max(),
    }
    return pd.DataFrame([row])


def _accuracy(task: Task, seeds: int) -> pd.DataFrame:
    teacher = task.teacher
    row = {"model": teacher.name, "weights": teacher.weights, "bytes": len(teacher.stored)}
    tables = [pd.DataFrame([row | _scores(task, teacher.predict_proba(task.test))]).assign(seed=0)]
    for name, flags in task.students.items():
        for seed in range(seeds):
            compute = partial(_score_student, task, flags, seed)
            table = cells.cell(f"{task.name} {flags} {seed}", _recipe(task, flags), compute)
            tables.append(table.assign(model=name, seed=seed))
    return pd.concat(tables).assign(data=task.name)


def _speed(task: Task) -> pd.DataFrame:
    def rate(predict: Callable[[], np.ndarray]) -> float:
        predict()
        return len(task.test) / float(np.median(timeit.repeat(predict, number=1, repeat=7)))

    def rates(predict: Callable[[pd.DataFrame], np.ndarray], onnx: bytes) -> dict[str, float]:
        python = rate(partial(predict, task.test))
        return {"python": python, "onnx": rate(in_onnx(onnx, task.test)) if onnx else np.nan}

    teacher = task.teacher
    rows = {teacher.name: rates(teacher.predict_proba, teacher.stored if teacher.weights else b"")}
    for name, flags in task.students.items():
        student = _distil(task, flags, seed=0)
        rows[name] = rates(student.predict_proba, exported(student))
    table = pd.DataFrame(rows).T.reset_index(names="model")
    return table.assign(data=task.name, hardware=describe())


def _table(results: Path) -> str:
    def read(suffix: str) -> list[pd.DataFrame]:
        paths = (results / f"{name}{suffix}.csv" for name in ("tables", "students-distilled"))
        return [pd.read_csv(path, index_col=["data", "model"]) for path in paths if path.exists()]

    def whole(value: float) -> str:
        return "" if np.isnan(value) else f"{value:,.0f}"

    def rate(key: tuple[str, str], column: str) -> str:
        values = [table.loc[key, column] for table in timed if key in table.index]
        return whole(float(f"{values[0]:.2g}")) if values else "not run"

    runs, timed = pd.concat(read("")), read("-speed")
    rows = [
        {
            "Data": key[0],
            "Model": key[1],
            "Accuracy, %": spread(100 * seeds["accuracy"], 2),
            "Log loss": spread(seeds["log_loss"], 3),
            "Weights": whole(seeds["weights"].mean()),
            "Size, kB": whole(seeds["bytes"].mean() / 1000),
            "Rows a second": rate(key, "python"),
            "In ONNX Runtime": rate(key, "onnx"),
        }
        for key, seeds in runs.groupby(["data", "model"], sort=False)
    ]
    return (
        f"{pages.markdown(pd.DataFrame(rows), index=False)}\n\nThe ONNX files' probabilities "
        f"differ from their students' by at most {runs['onnx_difference'].max():.1e}."
    ) + (f" Speeds are from {timed[0]['hardware'].iloc[0]}." if timed else "")
