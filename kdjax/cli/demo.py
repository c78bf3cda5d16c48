"""Two teachers that each know some handwritten digits, and a few labels, make one student."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import kdjax
from kdjax import runtime
from kdjax.cli.console import print_table, say

TEST_ROWS = 450
TEACHER_ROWS = 500
LABELS = 20


def run_demo(out: Path, *, seed: int, steps: int | None = None) -> None:
    """Trains, prints everyone's accuracy on held-out rows, and saves the student."""
    x, y = load_digits(return_X_y=True)

    def take(rows: np.ndarray, count: int) -> list[np.ndarray]:
        return train_test_split(rows, train_size=count, stratify=y[rows], random_state=seed)

    test, rest = take(np.arange(len(y)), TEST_ROWS)
    private, pool = take(rest, TEACHER_ROWS)
    labelled, _ = take(pool, LABELS)
    labels = np.where(np.isin(pool, labelled), y[pool], None)

    low, high = private[y[private] <= 5], private[y[private] >= 4]
    teachers = {
        "logistic regression": LogisticRegression(max_iter=1000).fit(x[low], y[low]),
        "random forest": RandomForestClassifier(random_state=seed).fit(x[high], y[high]),
    }
    black_boxes = [
        kdjax.Teacher(model.predict_proba, classes=model.classes_, name=name)
        for name, model in teachers.items()
    ]

    say(f"The student gets {len(pool)} images, {LABELS} of them labelled, and two teachers that")
    say(f"learned from {TEACHER_ROWS} others. It sees only the teachers' probabilities.")
    fit = functools.partial(kdjax.fit, x[pool], labels, model="auto", seed=seed, steps=steps)
    runtime.use_every_core()
    # Most of a small fit is compiling, which takes one core.
    with ThreadPoolExecutor(1) as thread:
        baseline = thread.submit(fit, method="supervised", progress=False)
        student = fit(teachers=black_boxes)
    alone = baseline.result()

    def row(name: str, classes: Sequence[object], predicted: np.ndarray) -> list[str]:
        return [name, f"{classes[0]}-{classes[-1]}", f"{np.mean(predicted == y[test]):.1%}"]

    print_table(
        ["model", "digits", f"accuracy on {TEST_ROWS} held-out images"],
        [
            *(row(f"teacher: {n}", m.classes_, m.predict(x[test])) for n, m in teachers.items()),
            row(f"{LABELS} labels alone", alone.classes, alone.predict(x[test])),
            row("student", student.classes, student.predict(x[test])),
        ],
    )
    student.save(out)
    say(f"Saved the student in {out}")
