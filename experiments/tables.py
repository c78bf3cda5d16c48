"""Distils boosted trees on Adult and a forest on Letter with `kdjax fit`, with no labels.

`accuracy` trains the students, and `speed` times them on an idle machine. Both write the table of
what distilling buys, in docs/results/students.md.
"""

import gzip
import io
import pickle

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier

from experiments import options as command_line
from experiments.datasets.archives import read_file
from experiments.datasets.lookup import find
from experiments.datasets.tables import UCI_URL, load_letter
from experiments.distilling import PLAIN, Task, Teacher, measure

ADULT_COLUMNS = (
    "age,workclass,fnlwgt,education,education-num,marital-status,occupation,relationship,race,sex,"
    "capital-gain,capital-loss,hours-per-week,native-country,income"
)
LETTER_TRAINING_ROWS = 16_000  # the split that its publisher suggests
LIKE_TABULAR = (
    "--set layers=2 --set hidden=96 --learning-rate 0.015 --weight-decay 0.05 --warmup 0.05"
)
STUDENTS = {
    "`auto`, default method": "--model auto",
    "`auto`": f"--model auto {PLAIN}",
    "`mlp`": f"--model mlp {PLAIN}",
    "`mlp` of 2 × 96": f"--model mlp {PLAIN} {LIKE_TABULAR}",
}


def as_teacher(
    name: str, trees: HistGradientBoostingClassifier | RandomForestClassifier
) -> Teacher:
    return Teacher(f"teacher: {name}", trees.predict_proba, trees.classes_, pickle.dumps(trees))


def _adult_file(name: str, rows: int | None) -> bytes:
    source = find("tables/adult.zip", f"tables/{name}.gz", url=f"{UCI_URL}/2/adult.zip")
    is_zip = source.suffix == ".zip"
    content = read_file(source, name) if is_zip else gzip.decompress(source.read_bytes())
    return b"".join(content.splitlines(keepends=True)[:rows])


def read_adult(name: str, rows: int | None = None) -> tuple[pd.DataFrame, np.ndarray]:
    """The raw table in adult.data or adult.test, and its labels."""
    file, names = io.BytesIO(_adult_file(name, rows)), ADULT_COLUMNS.split(",")
    x = pd.read_csv(file, names=names, skipinitialspace=True, na_values="?", comment="|")
    labels = x.pop("income").str.removesuffix(".").to_numpy(str)
    return x, labels


def adult(rows: int | None = None) -> Task:
    file = _adult_file("adult.data", rows)
    (x, y), test = read_adult("adult.data", rows), read_adult("adult.test", rows)
    text = list(x.select_dtypes(exclude="number"))
    trees = HistGradientBoostingClassifier(categorical_features=text, random_state=0).fit(x, y)
    flags = f"--columns {ADULT_COLUMNS} --ignore-column income"
    return Task("Adult", file, flags, as_teacher("boosted trees", trees), STUDENTS, x, *test)


def letter() -> Task:
    values, y = load_letter()
    x = pd.DataFrame(values).add_prefix("x")
    train, test = slice(LETTER_TRAINING_ROWS), slice(LETTER_TRAINING_ROWS, None)
    teacher = as_teacher("forest", RandomForestClassifier(random_state=0).fit(x[train], y[train]))
    file = x[train].to_csv(index=False).encode()
    return Task("Letter", file, "", teacher, STUDENTS, x[train], x[test], y[test])


if __name__ == "__main__":
    parser = command_line.parser(__doc__)
    parser.add_argument("part", nargs="?", choices=["accuracy", "speed"], default="accuracy")
    with command_line.running(parser) as options:
        brief = {"`auto`": "--model auto --steps 100"}
        tasks = [adult(1000)._replace(students=brief)] if options.quick else [adult(), letter()]
        measure(tasks, "tables", options)
