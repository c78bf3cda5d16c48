"""Times a student on one row of a raw table, and on series of lengths that it has not seen.

    python -m benchmarks.predictions [--clock cpu]

The students train for only a few steps, since their weights do not change the time.
"""

import argparse
import time
from collections.abc import Callable, Iterable

import jax
import numpy as np
import pandas as pd

import kdjax
from experiments.datasets.tables import load_r_table

CALLS = 200


def milliseconds(
    student: kdjax.Student, inputs: Iterable, clock: Callable[[], float]
) -> list[float]:
    times = []
    for x in inputs:
        start = clock()
        student.predict_proba(x)
        times.append(1000 * (clock() - start))
    return times


def tables() -> Iterable[tuple[str, pd.DataFrame, np.ndarray]]:
    for name in ("diamonds", "churn"):
        x, y = load_r_table(name)
        yield name, x, y
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(len(x)) % 997, "D")
    text = dict.fromkeys(x.select_dtypes("category"), str)
    yield "churn, as text, with a date", x.astype(text).assign(joined=days), y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall")
    clock = {"wall": time.perf_counter, "cpu": time.process_time}[parser.parse_args().clock]

    for name, x, y in tables():
        student = kdjax.fit(x, y, method="supervised", steps=2)
        rows = [x.iloc[[row]] for row in range(CALLS)]
        records = [[record] for record in x[:CALLS].to_dict("records")]
        frame, record = (np.median(milliseconds(student, each, clock)) for each in (rows, records))
        print(f"{name}, {x.shape[1]} columns: {frame:.2f} ms a row, or {record:.2f} as a dict")

    events = []

    def note(event: str, duration_secs: float, **_: object) -> None:
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    rng = np.random.default_rng(0)
    x = [rng.normal(size=(length, 3)) for length in rng.integers(20, 50, 64)]
    for model in ("lstm", "conv1d"):
        student = kdjax.fit(x, np.arange(64) % 2, model=model, method="supervised", steps=2)
        lengths = rng.choice(np.arange(10, 500), 40, replace=False)
        events.clear()
        times = milliseconds(student, [rng.normal(size=(1, n, 3)) for n in lengths], clock)
        compiled = sum(name.endswith("backend_compile_duration") for name in events)
        print(
            f"{model}, 40 new lengths from 10 to 500: {compiled} compilations, "
            f"{np.median(times):.2f} ms a series, and {sum(times) / 1000:.1f} s in all"
        )


if __name__ == "__main__":
    main()
