"""Measures every target of the speed page on this machine, the most important first."""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import joblib

from benchmarks import jobs
from benchmarks.jobs import Job
from benchmarks.workloads import WORKLOADS, comparisons

_MINUTES = {"cpu": 19.5, "gpu": 7.5}
_MOST_SIDE_BY_SIDE = 8


def plan(platform: str, *, quick: bool) -> list[list[Job]]:
    """The jobs, in groups that may be prepared side by side."""
    steps = [
        Job(name, "benchmarks.steps:prepare", (WORKLOADS[name], contenders, quick))
        for name, contenders in comparisons(platform).items()
    ]
    peak = Job("peak", "benchmarks.peak:prepare", (quick,))
    tc = Job("TC", "benchmarks.sweeps:prepare_tc", (quick,))
    dkdhtl = Job("dkdHTL", "benchmarks.sweeps:prepare_dkdhtl", (quick,))
    if platform == "gpu":
        tests = Job("tests", "benchmarks.processes:prepare_kernel_tests", (quick,))
        return [[tests], [tc, dkdhtl], [*steps, peak]]
    cold_start = Job("cold-start", "benchmarks.processes:prepare_cold_start", (quick,))
    return [[tc, peak], steps, [dkdhtl, cold_start]]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("platform", choices=_MINUTES, help="whose targets to measure")
    parser.add_argument("--only", nargs="+", metavar="JOB", help="such as TC, ELEC-8 or CNN")
    parser.add_argument(
        "--quick", action="store_true", help="a trial at tiny sizes, which needs no GPU"
    )
    parser.add_argument("--minutes", type=float, help="when to give up (default: 19.5, or 7.5)")
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(_MOST_SIDE_BY_SIDE, joblib.cpu_count()),
        help="how many to compile side by side; lower it if memory runs out",
    )
    parser.add_argument(
        "--results",
        type=Path,
        help="a folder (default: benchmarks/results, or with --quick a temporary one)",
    )
    return parser


def _set_up(*, on_gpu: bool, quick: bool) -> str:
    """Sets the environment that the jobs inherit, and returns how to start their processes."""
    # A trial may share the machine, where threads that wait for each other crawl.
    threads = str(1 if quick else joblib.cpu_count())
    os.environ |= {
        "OMP_NUM_THREADS": threads,
        "MKL_NUM_THREADS": threads,
        "OPENBLAS_NUM_THREADS": threads,
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "JAX_PLATFORMS": "cuda,cpu" if on_gpu else "cpu",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    if on_gpu:
        return "spawn"  # CUDA does not survive a fork.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    multiprocessing.set_forkserver_preload(["kdjax", "kdjax.api", "torch", "torch._dynamo"])
    return "forkserver"


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    start = time.monotonic()
    deadline = start + 60 * (options.minutes or _MINUTES[options.platform])
    on_gpu = options.platform == "gpu" and shutil.which("nvidia-smi") is not None
    if options.platform == "gpu" and not (on_gpu or options.quick):
        parser.error("this machine has no NVIDIA GPU; --quick tries the same jobs on its CPU")
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")

    groups = plan(options.platform, quick=options.quick)
    names = [job.name for group in groups for job in group]
    if unknown := set(options.only or ()) - set(names):
        parser.error(f"there is no job {', '.join(sorted(unknown))}; choose from {' '.join(names)}")
    names = options.only or names
    groups = [[job for job in group if job.name in names] for group in groups]
    batches = [g[i : i + options.jobs] for g in groups for i in range(0, len(g), options.jobs)]

    folder = options.results or Path(
        tempfile.mkdtemp() if options.quick else Path(__file__).parent / "results"
    )
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{options.platform}.json"
    # A job that fails must not leave an older figure standing.
    results = json.loads(path.read_text()) if path.exists() else {}
    results |= {name: {"failed": "not reached"} for name in names}

    start_method = _set_up(on_gpu=on_gpu, quick=options.quick)
    for batch in batches:
        if time.monotonic() >= deadline:
            break
        for name, result in jobs.run(batch, deadline, start_method):
            results[name] = result
            path.write_text(json.dumps(results, indent=1) + "\n")
            print(f"{time.monotonic() - start:4.0f} s  {name}: {json.dumps(result)}", flush=True)
    print(f"The results are in {path}.")
    if failed := [name for name in names if "failed" in results[name]]:
        sys.exit(f"These jobs gave no result. Run them again with: --only {' '.join(failed)}")


if __name__ == "__main__":
    main()
