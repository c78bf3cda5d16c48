"""What int8 weights save in an ONNX file, and what they cost, for docs/results/int8.md.

Each student is trained once, briefly. All but the last have a little over 100 kB of weights.
"""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import kdjax
from experiments import cells, datasets, distilling, pages, tables
from experiments import options as command_line
from kdjax.models import CNN, LSTM, MLP, Conv1D, Model, ResNet, Tabular

Part = tuple[Any, np.ndarray]


def letter() -> tuple[Part, Part]:
    (x, y), count = datasets.load_letter(), tables.LETTER_TRAINING_ROWS
    return (x[:count], y[:count]), (x[count:], y[count:])


DATA: dict[str, Callable[[], tuple[Part, Part]]] = {
    "MNIST": datasets.load_mnist,
    "ElectricDevices": functools.partial(datasets.load_series, "ELEC"),
    "Letter": letter,
    "Adult, raw": lambda: (tables.read_adult("adult.data"), tables.read_adult("adult.test")),
}
STUDENTS: list[tuple[str, Model, int]] = [
    ("MNIST", MLP(hidden=32), 3000),
    ("MNIST", CNN(), 500),
    ("MNIST", ResNet((1, 1), (16, 48), stem=16, bottleneck=False), 500),
    ("ElectricDevices", Conv1D(hidden=48), 500),
    ("ElectricDevices", LSTM(hidden=80, pooling="mean"), 500),
    ("Letter", Tabular(hidden=112), 3000),
    ("Adult, raw", Tabular(hidden=112), 1000),
    ("Letter", Tabular(hidden=16), 3000),  # a small file, for the description's share
]
FILES = {
    "full": {},
    "short": {"description": "short"},
    "int8": {"weights": "int8"},
}


def measure(data: str, model: Model, steps: int) -> dict[str, object]:
    train, (x, y) = DATA[data]()
    kind = type(model).__name__
    fit = functools.partial(kdjax.fit, *train, method="supervised", model=model, steps=steps)
    student = cells.student(f"{kind} on {data}", (model, steps), fit)
    files = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, options in FILES.items():
            student.export(path := Path(folder, name), "onnx", **options)
            files[name] = path.read_bytes()
    exact, rounded = (distilling.in_onnx(files[name], x)() for name in ("full", "int8"))
    classes = np.asarray(student.classes)
    return {
        "data": data,
        "model": kind,
        "weights": distilling.count_weights(student),
        **{f"{name}_bytes": len(content) for name, content in files.items()},
        "rows": len(y),
        "accuracy": np.mean(classes[exact.argmax(1)] == y),
        "int8_accuracy": np.mean(classes[rounded.argmax(1)] == y),
        "changed": np.mean(exact.argmax(1) != rounded.argmax(1)),
        "largest_move": np.abs(exact - rounded).max(),
    }


def table(runs: pd.DataFrame) -> str:
    def text(values: pd.Series, form: str) -> pd.Series:
        return values.map(f"{{:{form}}}".format)

    columns = {
        "Data": runs["data"],
        "Model": runs["model"],
        "Weights, kB": text(4 * runs["weights"] / 1000, ".0f"),
        "Full, kB": text(runs["full_bytes"] / 1000, ".0f"),
        "Short, kB": text(runs["short_bytes"] / 1000, ".0f"),
        "int8, kB": text(runs["int8_bytes"] / 1000, ".0f"),
        "int8 / full": text(runs["int8_bytes"] / runs["full_bytes"], ".2f"),
        "int8 / short": text(runs["int8_bytes"] / runs["short_bytes"], ".2f"),
        "Accuracy, %": text(100 * runs["accuracy"], ".2f"),
        "With int8": text(100 * (runs["int8_accuracy"] - runs["accuracy"]), "+.2f"),
        "Rows changed, %": text(100 * runs["changed"], ".2f"),
        "Largest move": text(runs["largest_move"], ".3f"),
    }
    return pages.markdown(pd.DataFrame(columns), index=False)


def main() -> None:
    with command_line.running(command_line.parser(__doc__)) as options:
        students = [("Letter", Tabular(), 10)] if options.quick else STUDENTS
        runs = pd.DataFrame([measure(*student) for student in students])
        runs.to_csv(options.results / "int8.csv", index=False, float_format="%.6g")
        distilling.publish(table(runs), options.docs / "int8.md", "int8")


if __name__ == "__main__":
    main()
