"""Time and peak memory of a whole sweep, at ten times the rows, runs, classes and teachers."""

import time
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

import kdjax
from benchmarks import tables
from benchmarks.memory import each_alone, peak_megabytes

_FEATURES = 64
_LABELLED_SHARE = 0.05
_EPOCHS = 10


class Size(NamedTuple):
    rows: int = 20_000
    runs: int = 20
    classes: int = 10
    teachers: int = 2


def _problem(size: Size) -> dict[str, Any]:
    """Gaussian classes, and noisy teachers that each know three fifths of them."""
    rng = np.random.default_rng(0)
    y = rng.integers(size.classes, size=size.rows)
    x = rng.standard_normal((size.rows, _FEATURES), np.float32)
    x += rng.standard_normal((size.classes, _FEATURES), np.float32)[y] / 2
    teachers = []
    for first in np.arange(size.teachers) * size.classes // size.teachers:
        own = (first + np.arange(size.classes * 3 // 5)) % size.classes
        scores = 3 * (y[:, None] == own) + rng.standard_normal((size.rows, len(own)))
        teachers.append(kdjax.Teacher.from_probs(softmax(scores, 1).astype(np.float32), own))
    labels = np.where(np.arange(size.rows) < _LABELLED_SHARE * size.rows, y, np.nan)
    return {"x": x, "y": labels, "teachers": teachers}


def _measure(case: tuple[str, str, Size]) -> dict[str, Any]:
    method, grown, size = case
    before, problem = peak_megabytes(), _problem(size)
    start = time.perf_counter()
    kdjax.sweep(**problem, method=method, seeds=size.runs, epochs=_EPOCHS, batch_size=128)
    return {
        "method": method,
        "grown": grown,
        **size._asdict(),
        "seconds": time.perf_counter() - start,
        "peak_megabytes": peak_megabytes(),
        "idle_megabytes": before,
    }


def main() -> None:
    base = Size()
    sizes = {name: base._replace(**{name: 10 * count}) for name, count in base._asdict().items()}
    # The floor is what any sweep costs: mostly compilation.
    sizes = {"floor": base._replace(rows=500, runs=2), "nothing": base, **sizes}
    cases = [(method, *item) for method in ("auto", "tc") for item in sizes.items()]
    tables.write("growth", pd.DataFrame(each_alone(_measure, cases)))


if __name__ == "__main__":
    main()
