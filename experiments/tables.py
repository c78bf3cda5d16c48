"""Distils boosted trees on Adult and a forest on Letter with `kdjax fit`, with no labels.

`accuracy` trains the students, and `speed` times them on an idle machine. Both write the table in
docs/tables.md.
"""

import argparse
import contextlib
import gzip
import hashlib
import io
import pickle
import re
import tempfile
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import onnxruntime
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.metrics import log_loss

import kdjax
from experiments import cells, pages
from experiments import options as command_line
from experiments.datasets.archives import read_file
from experiments.datasets.lookup import find
from experiments.datasets.tables import UCI_URL, load_letter
from experiments.hardware import describe
from kdjax import cli
from kdjax.models import tabular

ADULT_COLUMNS = (
    "age,workclass,fnlwgt,education,education-num,marital-status,occupation,relationship,race,sex,"
    "capital-gain,capital-loss,hours-per-week,native-country,income"
)
LETTER_TRAINING_ROWS = 16_000  # the split that its publisher suggests
PLAIN = "--method hinton --set temperature=1"
LIKE_TABULAR = (
    "--set layers=2 --set hidden=96 --learning-rate 0.015 --weight-decay 0.05 --warmup 0.05"
)
STUDENTS = {
    "`auto`": "--model auto",
    "`auto`, plain distillation": f"--model auto {PLAIN}",
    "`mlp`": "--model mlp",
    "`mlp` of 2 × 96, plain distillation": f"--model mlp {PLAIN} {LIKE_TABULAR}",
}
TEACHER = "teacher"

Trees = HistGradientBoostingClassifier | RandomForestClassifier


class Task(NamedTuple):
    """`file` holds the training rows as `kdjax fit` gets them, and `flags` say how to read it."""

    name: str
    file: bytes
    flags: str
    teacher: Trees
    train: pd.DataFrame
    test: pd.DataFrame
    test_labels: np.ndarray


def adult(rows: int | None) -> Task:
    def lines(name: str) -> bytes:
        source = find("tables/adult.zip", f"tables/{name}.gz", url=f"{UCI_URL}/2/adult.zip")
        is_zip = source.suffix == ".zip"
        content = read_file(source, name) if is_zip else gzip.decompress(source.read_bytes())
        return b"".join(content.splitlines(keepends=True)[:rows])

    def table(content: bytes) -> tuple[pd.DataFrame, np.ndarray]:
        names = ADULT_COLUMNS.split(",")
        x = pd.read_csv(
            io.BytesIO(content), names=names, skipinitialspace=True, na_values="?", comment="|"
        )
        labels = x.pop("income").str.removesuffix(".").to_numpy(str)
        return x, labels

    file = lines("adult.data")
    (x, y), test = table(file), table(lines("adult.test"))
    text = list(x.select_dtypes(exclude="number"))
    teacher = HistGradientBoostingClassifier(categorical_features=text, random_state=0).fit(x, y)
    flags = f"--columns {ADULT_COLUMNS} --ignore-column income"
    return Task("Adult", file, flags, teacher, x, *test)


def letter(rows: int | None) -> Task:
    values, y = load_letter()[:2]
    x = pd.DataFrame(values).add_prefix("x")
    train, test = slice(rows or LETTER_TRAINING_ROWS), slice(-(rows or 4000), None)
    teacher = RandomForestClassifier(random_state=0).fit(x[train], y[train])
    file = x[train].to_csv(index=False).encode()
    return Task("Letter", file, "", teacher, x[train], x[test], y[test])


def distil(task: Task, flags: str, seed: int) -> kdjax.Student:
    def train() -> kdjax.Student:
        answers = pd.DataFrame(
            task.teacher.predict_proba(task.train), columns=task.teacher.classes_
        )
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            Path("rows.csv").write_bytes(task.file)
            answers.to_csv("answers.csv", index=False)
            line = f"fit rows.csv --teacher answers.csv {task.flags} {flags} --seed {seed} --out s"
            with contextlib.redirect_stdout(io.StringIO()):
                if cli.main(line.split()):
                    raise kdjax.InputError(f"kdjax {line} failed.")
            return kdjax.load("s")

    return cells.student(f"{task.name} {flags} {seed}", recipe(task, flags), train)


def recipe(task: Task, flags: str) -> tuple[object, ...]:
    """What decides a student. Both kinds of `auto` may change from one release to the next."""
    method = "" if PLAIN in flags else cells.version(kdjax.methods.Auto())
    model = hashlib.sha256(Path(tabular.__file__).read_bytes()).hexdigest()
    return len(task.train), method, model if "--model auto" in flags else ""


def exported(student: kdjax.Student) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        student.export(path := Path(folder, "student.onnx"), "onnx")
        return path.read_bytes()


def onnx_run(model: bytes, x: pd.DataFrame) -> Callable[[], np.ndarray]:
    """Predicts `x` in ONNX Runtime, from its columns as arrays."""
    session = onnxruntime.InferenceSession(model)
    types = {value.name: value.type for value in session.get_inputs()}
    if list(types) == ["x"]:
        inputs = {"x": np.ascontiguousarray(x, np.float32)}
    else:
        inputs = {
            name: x[name].fillna("").to_numpy(object)
            if "string" in kind
            else x[name].to_numpy(float)
            for name, kind in types.items()
        }
    return lambda: session.run(["probabilities"], inputs)[0]


def spoiled(x: pd.DataFrame) -> pd.DataFrame:
    """With a tenth of each column missing and, in text, another tenth unseen."""
    draws = np.random.default_rng(0).random(x.shape)
    is_text = np.array([dtype.kind not in "iuf" for dtype in x.dtypes])
    return x.mask(draws < 0.1).mask((draws > 0.9) & is_text, "never seen") if is_text.any() else x


def scores(task: Task, probs: np.ndarray) -> dict[str, float]:
    probs = probs / probs.sum(1, keepdims=True, dtype=float)
    classes = task.teacher.classes_
    return {
        "accuracy": float(np.mean(classes[probs.argmax(1)] == task.test_labels)),
        "log_loss": log_loss(task.test_labels, probs, labels=classes),
    }


def score_student(task: Task, flags: str, seed: int) -> pd.DataFrame:
    student, hard = distil(task, flags, seed), spoiled(task.test)
    model = exported(student)
    row = scores(task, student.predict_proba(task.test)) | {
        "weights": sum(array.size for array in jax.tree.leaves(student.variables)),
        "bytes": len(model),
        "onnx_difference": abs(onnx_run(model, hard)() - student.predict_proba(hard)).max(),
    }
    return pd.DataFrame([row])


def accuracy(task: Task, students: dict[str, str], seeds: int) -> pd.DataFrame:
    size = {"bytes": len(pickle.dumps(task.teacher))}
    teacher = scores(task, task.teacher.predict_proba(task.test)) | size
    tables = [pd.DataFrame([{"model": TEACHER, "seed": 0, **teacher}])]
    for name, flags in students.items():
        for seed in range(seeds):
            compute = partial(score_student, task, flags, seed)
            table = cells.cell(f"{task.name} {flags} {seed}", recipe(task, flags), compute)
            tables.append(table.assign(model=name, seed=seed))
    return pd.concat(tables).assign(data=task.name)


def speed(task: Task, students: dict[str, str], repeats: int) -> pd.DataFrame:
    def rate(predict: Callable[[], np.ndarray]) -> float:
        predict()
        return len(task.test) / float(np.median(timeit.repeat(predict, number=1, repeat=repeats)))

    rows = [{"model": TEACHER, "python": rate(partial(task.teacher.predict_proba, task.test))}]
    for name, flags in students.items():
        student = distil(task, flags, seed=0)
        python = rate(partial(student.predict_proba, task.test))
        onnx = rate(onnx_run(exported(student), task.test))
        rows.append({"model": name, "python": python, "onnx": onnx})
    return pd.DataFrame(rows).assign(data=task.name, hardware=describe())


def write_page(results: Path, docs: Path) -> None:
    """Replaces what stands between the page's two marks."""
    runs, timed = pd.read_csv(results / "tables.csv"), results / "tables-speed.csv"
    rates = pd.read_csv(timed, index_col=["data", "model"]) if timed.exists() else None

    def spread(values: pd.Series, digits: int) -> str:
        deviation = f" ± {values.std():.{digits}f}" if len(values) > 1 else ""
        return f"{values.mean():.{digits}f}{deviation}"

    def rate(key: tuple[str, str], column: str) -> str:
        if rates is None:
            return "not run"
        return "" if np.isnan(value := rates.loc[key, column]) else f"{float(f'{value:.2g}'):,.0f}"

    rows = [
        {
            "Data": key[0],
            "Model": key[1],
            "Accuracy, %": spread(100 * seeds["accuracy"], 2),
            "Log loss": spread(seeds["log_loss"], 4),
            "Weights": "" if key[1] == TEACHER else f"{seeds['weights'].mean():,.0f}",
            "Size, kB": f"{seeds['bytes'].mean() / 1000:,.0f}",
            "Rows a second": rate(key, "python"),
            "In ONNX Runtime": rate(key, "onnx"),
        }
        for key, seeds in runs.groupby(["data", "model"], sort=False)
    ]
    text = (
        f"{pages.markdown(pd.DataFrame(rows), index=False)}\n\nThe ONNX files' probabilities are "
        f"within {runs['onnx_difference'].max():.0e} of their students'."
    )
    text += "" if rates is None else f" Speeds are from {rates['hardware'].iloc[0]}."
    page = (command_line.CHECKOUT / "docs" / "tables.md").read_text(encoding="utf-8")
    marked = re.compile(r"(?<=<!-- experiments.tables -->\n).*(?=<!-- end -->)", re.DOTALL)
    (docs / "tables.md").write_text(marked.sub(lambda _: f"{text}\n", page), encoding="utf-8")
    print(text)


def main(options: argparse.Namespace) -> None:
    warnings.filterwarnings("ignore", "x has (unseen|missing)|.* has no labels")
    if options.quick:
        tasks, students, seeds = [adult(1000)], {"`auto`": "--model auto --steps 100"}, 1
    else:
        tasks, students, seeds = [adult(None), letter(None)], STUDENTS, 3
    if options.part == "accuracy":
        runs = pd.concat(accuracy(task, students, seeds) for task in tasks)
        runs.to_csv(options.results / "tables.csv", index=False, float_format="%.6g")
    if options.part == "speed" or options.quick:
        rates = pd.concat(speed(task, students, repeats=7) for task in tasks)
        rates.to_csv(options.results / "tables-speed.csv", index=False, float_format="%.0f")
    write_page(options.results, options.docs)


if __name__ == "__main__":
    parser = command_line.parser(__doc__)
    parser.add_argument("part", nargs="?", choices=["accuracy", "speed"], default="accuracy")
    with command_line.running(parser) as given:
        main(given)
