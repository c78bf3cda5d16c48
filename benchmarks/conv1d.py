"""Times a training step of the conv1d student on a CPU, in `kdjax.sweep` and in eager PyTorch."""

import argparse
import math
import sys

import pandas as pd

from benchmarks import jobs, tables
from benchmarks.workloads import CONV1DS, ON_A_CPU

_ROUNDS = 5
_COLUMNS = ["kdjax_one_run", "kdjax", "torch", "torch_one_thread"]  # as in ON_A_CPU


def main(quick: bool) -> None:
    planned = [
        jobs.Job(name, "benchmarks.steps:prepare", (work, ON_A_CPU, quick, _ROUNDS))
        for name, work in CONV1DS.items()
    ]
    start_method, rows = jobs.set_up(on_gpu=False, quick=quick), []
    for name, result in jobs.run(planned[-1:] if quick else planned, math.inf, start_method):
        if "failed" in result:
            sys.exit(f"{name} failed: {result['failed']}")
        work = CONV1DS[name]
        milliseconds = pd.DataFrame(result["microseconds"]).set_axis(_COLUMNS, axis=1) / 1000
        ratios = milliseconds[["torch", "torch_one_thread"]].min(axis=1) / milliseconds["kdjax"]
        rows.append(
            {
                **dict(zip(("steps", "channels"), work.row_shape, strict=True)),
                "batch_size": work.batch_size,
                "stride": work.stride,
                **milliseconds.median(),
                "ratio": ratios.median(),
                "least_ratio": ratios.min(),
                "most_ratio": ratios.max(),
                "torch_version": result["torch"],
                "rivals_apart": result["rivals_apart"],
            }
        )
    if quick:
        print(rows)
    else:
        tables.write("conv1d", pd.DataFrame(rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tiny shape, and nothing is written")
    main(parser.parse_args().quick)
