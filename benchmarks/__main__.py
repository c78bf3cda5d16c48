"""Times a training step of kdjax, PyTorch and stock Flax."""

import argparse
import multiprocessing
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.cases import AGREEMENT, Case, serve
from benchmarks.workloads import GRID_RUNS, TARGETS, WORKLOADS

_LOSS_TOLERANCE = 2e-3  # TF32 keeps ten bits


def cases(workloads: Sequence[str], run_counts: Sequence[int], *, gpu: bool) -> Iterator[Case]:
    """Ordered so that cases compiled side by side are of different workloads, and fit in memory."""
    # One after another, PyTorch's runs each take the time of the first.
    for contender in ["PyTorch eager", *["PyTorch graph"] * gpu]:
        yield from (Case(name, contender, 1) for name in workloads)
    yield from (Case(name, AGREEMENT, 4) for name in workloads)
    for runs in [*[GRID_RUNS] * gpu, *run_counts]:
        names = [n for n in workloads if runs in run_counts or WORKLOADS[n].kind != "lstm"]
        for contender in ["kdjax", "Flax", *["PyTorch streams"] * (gpu and runs > 1)]:
            yield from (Case(name, contender, runs) for name in names)


def target_cases(workloads: Sequence[str], *, gpu: bool) -> Iterator[Case]:
    """Only what the targets compare, each pair in a row so that both meet the same machine."""
    targets = [t for t in TARGETS if t[0] == ("gpu" if gpu else "cpu") and t[1] in workloads]
    planned = [Case(name, AGREEMENT, 4) for _, name, *_ in targets]
    for _, name, runs, rival, rival_runs, _ in targets:
        planned += [Case(name, "kdjax", runs), Case(name, rival, rival_runs)]
    return iter(dict.fromkeys(planned))


def measure(batch: Sequence[Case], timeout: float) -> Iterator[dict[str, Any]]:
    """Compiles the cases side by side, then times each while the others wait."""
    context, workers = multiprocessing.get_context("spawn"), []
    for case in batch:
        ours, theirs = context.Pipe()
        process = context.Process(target=serve, args=(case, theirs), daemon=True)
        process.start()
        theirs.close()
        workers.append((case, process, ours))

    def receive(process: Any, pipe: Any) -> Any:
        try:
            return pipe.recv() if pipe.poll(timeout) else process.kill()
        except EOFError:
            return None

    ready = [receive(process, pipe) for _, process, pipe in workers]
    for (case, process, pipe), compiled in zip(workers, ready, strict=True):
        if compiled:
            pipe.send("go")
        row = case._asdict() | ((compiled and receive(process, pipe)) or {"failed": True})
        process.kill()
        process.join()
        print(row, file=sys.stderr)
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--runs", nargs="+", type=int, default=[1, 32, 256])
    parser.add_argument("--targets", action="store_true", help="only what the targets compare")
    parser.add_argument("--jobs", type=int, default=1, help="cases to compile side by side")
    parser.add_argument(
        "--timeout", type=float, default=120, help="seconds before a case is dropped"
    )
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results")
    options = parser.parse_args()

    gpu = bool(shutil.which("nvidia-smi")) and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    if options.targets:
        planned = list(target_cases(options.workloads, gpu=gpu))
    else:
        planned = list(cases(options.workloads, options.runs, gpu=gpu))
    rows = []
    for start in range(0, len(planned), options.jobs):
        for row in measure(planned[start : start + options.jobs], options.timeout):
            rows.append(row)
            path = options.results / f"steps-{'gpu' if gpu else 'cpu'}.csv"
            pd.DataFrame(rows).to_csv(path, index=False, float_format="%.4g")
    for row in rows:
        if row["contender"] == AGREEMENT and not row.get("loss_gap", 1) < _LOSS_TOLERANCE:
            sys.exit(f"The contenders' losses disagree, so their times cannot be compared: {row}")


if __name__ == "__main__":
    main()
