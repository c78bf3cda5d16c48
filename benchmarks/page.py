"""Writes docs/results/speed.md from the results of `python -m benchmarks`."""

import json
import math
import statistics
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from benchmarks import tables
from benchmarks.jobs import Result
from benchmarks.workloads import (
    EAGER,
    GRAPH,
    ONE_THREAD,
    TARGETS,
    TC_TARGETS,
    WORKLOADS,
    Contender,
    Target,
    comparisons,
)
from experiments import pages
from experiments.options import CHECKOUT

_UNMEASURED = "unmeasured"
_SWEEPS = {"TC": "TC on SYN", "dkdHTL": "dkdHTL's grid on MNIST"}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _ratio(value: float, target: float = 0) -> str:
    if math.isnan(value):
        return _UNMEASURED
    return f"{_number(value)}×" if value >= target else f"{_number(value)}×, **missed**"


def _runs(count: int) -> str:
    return "1 run" if count == 1 else f"{count} runs"


class Measured:
    """One platform's results, and the parts of the page that show them."""

    def __init__(self, platform: str, folder: Path):
        path = folder / f"{platform}.json"
        jobs: dict[str, Result] = json.loads(path.read_text()) if path.exists() else {}
        self.platform = platform
        self.failures = {name: job["failed"] for name, job in jobs.items() if "failed" in job}
        self.jobs = {name: job for name, job in jobs.items() if name not in self.failures}
        self.steps = {name: job for name, job in self.jobs.items() if name in WORKLOADS}
        self.peak = max(self.jobs["peak"]["gigaflops"].values()) if "peak" in self.jobs else None

    def microseconds(self, workload: str, contender: Contender) -> float:
        rounds = self.steps.get(workload, {}).get("microseconds", {})
        return statistics.median(rounds.get(str(contender), [math.nan]))

    def speed_up(self, workload: str, ours: Contender, rival: Contender) -> float:
        theirs = self.microseconds(workload, rival)
        if rival == EAGER:
            theirs = min(theirs, self.microseconds(workload, ONE_THREAD))
        return theirs / self.microseconds(workload, ours)

    def hardware(self) -> str:
        return "; ".join(sorted({job["hardware"] for job in self.jobs.values()}))

    def setup(self) -> str:
        sentences = [f"Measured on **{self.hardware()}**."]
        if not self.jobs:
            sentences = [f"**Nothing here has been measured on a {self.platform.upper()}.**"]
        if self.peak:
            sentences.append(f"Its arithmetic peak was {self.peak:,} GFLOP/s.")
        if self.steps:
            jobs = self.steps.values()
            rounds = [times for job in jobs for times in job["microseconds"].values()]
            spreads = [(max(times) - min(times)) / statistics.median(times) for times in rounds]
            sentences.append(
                f"PyTorch was {', '.join(sorted({job['torch'] for job in jobs}))}. "
                "The slowest and fastest rounds of a timing typically differ by "
                f"{statistics.median(spreads):.0%}, and at worst by {max(spreads):.0%}. "
                "The contenders' losses differ by at most "
                f"{max(job['loss_gap'] for job in jobs):.0e}, relatively."
            )
        if "tests" in self.jobs:
            sentences.append(f"The kernel's tests gave: {self.jobs['tests']['summary']}.")
        sentences += [f"The job {name} failed ({why})." for name, why in self.failures.items()]
        return " ".join(sentences)

    def ratios(self) -> str:
        """A table for the LSTMs, and a row for each other target."""

        def title(target: Target) -> str:
            return f"{_runs(target.ours.runs)} against {target.rival.name} ({target.ratio}×)"

        def cell(target: Target, workload: str) -> str:
            return _ratio(self.speed_up(workload, target.ours, target.rival), target.ratio)

        targets = TARGETS[self.platform]
        lstms = {
            title(target): {workload: cell(target, workload) for workload in target.workloads}
            for target in targets
            if len(target.workloads) > 1
        }
        others = [
            (target.workloads[0], title(target), cell(target, target.workloads[0]))
            for target in targets
            if len(target.workloads) == 1
        ]
        rest = pd.DataFrame(others, columns=["", "comparison (target)", "speed-up"])
        return f"{pages.markdown(pd.DataFrame(lstms))}\n\n{pages.markdown(rest, index=False)}"

    def times(self) -> str:
        if not self.steps:
            return ""
        times: dict[str, dict[str, str]] = {}
        shares: dict[str, dict[str, str]] = {}
        for workload, contenders in comparisons(self.platform).items():
            for contender in contenders:
                if math.isnan(time := self.microseconds(workload, contender)):
                    continue
                times.setdefault(str(contender), {})[workload] = _number(time)
                if self.peak and contender.name == "kdjax":
                    share = WORKLOADS[workload].flops() / (1e3 * time) / self.peak
                    title = f"share of peak, {_runs(contender.runs)}"
                    shares.setdefault(title, {})[workload] = f"{share:.1%}"
        table = pd.DataFrame(dict(sorted(times.items())) | shares)
        return f"Microseconds for a step of one run:\n\n{pages.markdown(table)}"

    def plot(self, docs: Path) -> str:
        if not self.steps:
            return ""
        rival = EAGER if self.platform == "cpu" else GRAPH
        speed_ups: dict[str, dict[str, float]] = {}
        for workload, contenders in comparisons(self.platform).items():
            for contender in contenders:
                if not contender.name.startswith("PyTorch"):
                    value = self.speed_up(workload, contender, rival)
                    speed_ups.setdefault(str(contender), {})[workload] = value
        figure = Figure(figsize=(9, 3), layout="constrained")
        axes = figure.subplots()
        pd.DataFrame(speed_ups).plot.bar(ax=axes, logy=True, rot=0, width=0.8, fontsize=8)
        axes.yaxis.set_major_formatter("{x:g}×")
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=self.hardware(), ylabel=f"speed-up over {rival}")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        name = "speed" if self.platform == "cpu" else "speed-gpu"
        figure.savefig(docs / f"{name}.png", dpi=110)
        return f"![Speed-up of a step over {rival}; higher is faster]({name}.png)"

    def sweeps(self) -> str:
        rows = []
        for name, title in _SWEEPS.items():
            if (job := self.jobs.get(name)) is None:
                continue
            targets = TC_TARGETS if (name, self.platform) == ("TC", "cpu") else {}
            row = {"whole sweep": f"{title}, {_runs(job['runs'])}"}
            row["PyTorch"] = (
                f"{_number(job['torch_seconds'])} s ({_runs(job['torch_runs_timed'])} timed)"
            )
            for state in ("warm", "cold"):
                seconds = job[f"{state}_seconds"]
                ratio = _ratio(job["torch_seconds"] / seconds, targets.get(state, 0))
                goal = f"; target {targets[state]}×" if targets else ""
                row[f"kdjax {state}"] = f"{_number(seconds)} s ({ratio}{goal})"
            row["accuracy, PyTorch / kdjax"] = (
                f"{job['torch_accuracy']:.3f} / {job['accuracy']:.3f}"
            )
            rows.append(row)
        if not rows:
            return f"The whole sweeps are {_UNMEASURED}."
        return pages.markdown(pd.DataFrame(rows), index=False)

    def cold_start(self) -> str:
        if "cold-start" not in self.jobs:
            return f"Cold starts are {_UNMEASURED}."
        seconds = self.jobs["cold-start"]["seconds"]
        return (
            "From the start of Python to its end, with no compilation cache, one TC run of 500 + "
            f"6,000 steps on SYN takes {seconds['tc']:.1f} s (target 15 s), and `kdjax demo` takes "
            f"{seconds['demo']:.1f} s (target 60 s). Each is the median of three."
        )


def _conv1d(path: Path) -> str:
    if not path.exists():
        return f"It is {_UNMEASURED}."
    rows = pd.read_csv(path)
    table = rows[["steps", "channels"]].assign(
        batch=rows["batch_size"],
        **{
            "PyTorch eager": rows[["torch", "torch_one_thread"]].min(axis=1).map(_number),
            "kdjax, 1 run": rows["kdjax_one_run"].map(_number),
            "kdjax, 32 runs": rows["kdjax"].map(_number),
            "32 runs against PyTorch (1.5×)": rows["ratio"].map(lambda ratio: _ratio(ratio, 1.5)),
        },
    )
    return f"{pages.markdown(table, index=False)}\n\nMeasured on {rows['hardware'][0]}."


def write(results: Path = tables.FOLDER, docs: Path = CHECKOUT / "docs/results") -> None:
    cpu, gpu = Measured("cpu", results), Measured("gpu", results)
    values = {"cold_start": cpu.cold_start(), "conv1d": _conv1d(results / "conv1d.csv")}
    for measured in (cpu, gpu):
        parts = {
            "setup": measured.setup(),
            "ratios": measured.ratios(),
            "plot": measured.plot(docs),
            "times": measured.times(),
            "sweeps": measured.sweeps(),
        }
        values |= {f"{measured.platform}_{name}": text for name, text in parts.items()}
    pages.render(Path(__file__).with_name("page.md"), docs / "speed.md", **values)


if __name__ == "__main__":
    write()
