"""Writes docs/results/speed.md from benchmarks/results."""

import json
import statistics
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from benchmarks import tables
from benchmarks.jobs import Result
from benchmarks.workloads import COMPARISONS, WORKLOADS
from experiments import pages
from experiments.options import CHECKOUT

_SWEEPS = {"TC": "TC on SYN", "dkdHTL": "dkdHTL's grid on MNIST"}
_STUDIES = {"validated": "MLP, 50,000 rows, 30 epochs", "width": "ELEC-8, 7,000 rows, 5 epochs"}
_SHARED_PROCESS = "PyTorch's steps were timed in kdjax's process, which may have slowed them."


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _runs(count: int) -> str:
    return "1 run" if count == 1 else f"{count:,} runs"


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def _table(rows: list[dict[str, str]]) -> str:
    return pages.markdown(pd.DataFrame(rows), index=False) if rows else ""


class Measured:
    """One platform's results, and the parts of the page that show them."""

    def __init__(self, platform: str, folder: Path):
        path = folder / f"{platform}.json"
        jobs: dict[str, Result] = json.loads(path.read_text()) if path.exists() else {}
        self.platform = platform
        self.failures = {name: job["failed"] for name, job in jobs.items() if "failed" in job}
        self.jobs = {name: job for name, job in jobs.items() if name not in self.failures}
        self.steps = {name: self.jobs[name] for name in COMPARISONS[platform] if name in self.jobs}
        self.peak = max(self.jobs["peak"]["gigaflops"].values()) if "peak" in self.jobs else None

    def section(self, docs: Path) -> str:
        if not self.jobs:
            return f"No speed has been measured on a {self.platform.upper()}."
        steps = self._steps(docs) if self.steps else ""
        sweeps = self._sweeps(), self._widths(), self._matching()
        return _paragraphs(self._setup(), steps, *sweeps, self._cold_start())

    def _hardware(self) -> str:
        return "; ".join(sorted({job["hardware"] for job in self.jobs.values()}))

    def _setup(self) -> str:
        sentences = [f"Measured on **{self._hardware()}**."]
        if self.peak:
            sentences.append(f"Its arithmetic peak was {self.peak:,} GFLOP/s.")
        if jobs := self.steps.values():
            rounds = [times for job in jobs for times in job["microseconds"].values()]
            spreads = [(max(times) - min(times)) / statistics.median(times) for times in rounds]
            sentences.append(
                f"PyTorch was {', '.join(sorted({job['torch'] for job in jobs}))}. "
                "A timing's rounds typically differ by "
                f"{statistics.median(spreads):.0%}, and at worst by {max(spreads):.0%}. "
                "The contenders' losses differ by at most "
                f"{max(job['loss_gap'] for job in jobs):.0e}, relatively."
            )
        if not all("rivals_apart" in job for job in jobs):
            sentences.append(_SHARED_PROCESS)
        if "kernel" in self.jobs:
            error = max(self.jobs["kernel"]["errors"].values())
            sentences.append(f"The fused LSTM agreed with the scan within {error:.0e}.")
        sentences += [f"The job {name} failed ({why})." for name, why in self.failures.items()]
        return " ".join(sentences)

    def _steps(self, docs: Path) -> str:
        rounds = pd.DataFrame({name: job["microseconds"] for name, job in self.steps.items()})
        times = rounds.T.map(statistics.median, na_action="ignore").sort_index(axis=1)
        torch = times.filter(like="PyTorch")
        speed_ups = times.drop(columns=torch.columns).rdiv(torch.min(axis=1), axis=0)
        table = times.map(_number, na_action="ignore")
        for name in speed_ups:
            table[name] += speed_ups[name].map(lambda x: f" ({_number(x)}×)", na_action="ignore")
        if self.peak:
            counted = [name for name in times.index if WORKLOADS[name].kind != "conv1d"]
            flops = pd.Series({name: WORKLOADS[name].flops() for name in counted}, dtype=float)
            for name, column in times.filter(regex="^kdjax( products)?,").items():
                share = flops / (1e3 * column) / self.peak
                table[f"share of peak ({name})"] = share.map("{:.1%}".format, na_action="ignore")
        return _paragraphs(
            "These are microseconds for a step of one run, with the speed-up over PyTorch.",
            pages.markdown(table),
            self._plot(speed_ups, docs),
        )

    def _plot(self, speed_ups: pd.DataFrame, docs: Path) -> str:
        figure = Figure(figsize=(9, 3), layout="constrained")
        axes = figure.subplots()
        speed_ups.plot.bar(ax=axes, logy=True, rot=0, width=0.8, fontsize=8)
        axes.yaxis.set_major_formatter("{x:g}×")
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=self._hardware(), ylabel="speed-up over PyTorch")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        name = "speed.png" if self.platform == "cpu" else "speed-gpu.png"
        figure.savefig(docs / name, dpi=110)
        return f"![Speed-up of a step over PyTorch; higher is faster]({name})"

    def _sweeps(self) -> str:
        def row(title: str, job: Result) -> dict[str, str]:
            theirs, generated = job["torch_seconds"], job.get("data") == "generated"
            cells = {
                "whole sweep": f"{title}, {_runs(job['runs'])}",
                "PyTorch": f"{_number(theirs)} s ({_runs(job['torch_runs_timed'])} timed)",
            }
            for state in ("warm", "cold"):
                ours = job[f"{state}_seconds"]
                cells[f"kdjax {state}"] = f"{_number(ours)} s ({_number(theirs / ours)}×)"
            if generated:
                cells["whole sweep"] += ", on generated data of that shape"
            cells["accuracy, PyTorch / kdjax"] = "{torch_accuracy:.3f} / {accuracy:.3f}".format(
                **job
            )
            return cells

        return _table(
            [row(_SWEEPS[name], self.jobs[name]) for name in _SWEEPS if name in self.jobs]
        )

    def _widths(self) -> str:
        def row(title: str, sweep: Result) -> dict[str, str]:
            return {
                "validated every epoch, on generated data": f"{title}, {_runs(sweep['runs'])}",
                "seconds": _number(sweep["seconds"]),
                "runs a second": _number(sweep["runs_a_second"]),
                "card busy": "" if sweep["busy"] is None else f"{sweep['busy']:.0%}",
            }

        studies = {title: self.jobs[name] for name, title in _STUDIES.items() if name in self.jobs}
        return _table([row(title, one) for title, job in studies.items() for one in job["sweeps"]])

    def _matching(self) -> str:
        job = self.jobs.get("matching")
        return _matching(pd.DataFrame(job["rows"]).assign(hardware=job["hardware"])) if job else ""

    def _cold_start(self) -> str:
        if "cold-start" not in self.jobs:
            return ""
        return (
            "As a whole process with no compilation cache, one TC run of 500 + 6,000 steps on SYN "
            "takes {tc:.1f} s (the median of three)."
        ).format(**self.jobs["cold-start"]["seconds"])


def _conv1d(rows: pd.DataFrame) -> str:
    table = rows[["steps", "channels"]].assign(
        batch=rows["batch_size"],
        **{
            "PyTorch eager": rows[["torch", "torch_one_thread"]].min(axis=1).map(_number),
            "kdjax, 1 run": rows["kdjax_one_run"].map(_number),
            "kdjax, 32 runs": rows["kdjax"].map(_number),
            "speed-up, 32 runs": rows["ratio"].map(_number) + "×",
        },
    )
    caveat = "" if "rivals_apart" in rows else f" {_SHARED_PROCESS}"
    setup = f"Measured on {rows['hardware'][0]}.{caveat}"
    return _paragraphs(pages.markdown(table, index=False), setup)


def _host(rows: pd.DataFrame) -> str:
    table = rows[["measure"]].assign(value=rows["value"].map(_number) + " " + rows["unit"])
    return _paragraphs(pages.markdown(table, index=False), f"Measured on {rows['hardware'][0]}.")


def _matching(rows: pd.DataFrame) -> str:
    table = rows[["student", "runs"]].assign(
        **{
            "the best loop by hand": rows["by_hand"].map(_number),
            "kdjax": rows["kdjax"].map(_number),
            "speed-up": (rows["by_hand"] / rows["kdjax"]).map(_number) + "×",
            "kdjax without `augment`": rows["unchanged_rows"].map(_number),
            "host time added": rows["added_host"].round().map("{:.0f}".format),
        }
    )
    setup = f"These are microseconds for a step of all the runs, on {rows['hardware'][0]}."
    return _paragraphs(pages.markdown(table, index=False), setup)


def write(results: Path = tables.FOLDER, docs: Path = CHECKOUT / "docs/results") -> None:
    values = {platform: Measured(platform, results).section(docs) for platform in COMPARISONS}
    for name, show in {"conv1d": _conv1d, "host": _host, "matching": _matching}.items():
        path = results / f"{name}.csv"
        values[name] = show(pd.read_csv(path)) if path.exists() else pages.NOT_RUN
    pages.render(Path(__file__).with_name("page.md"), docs / "speed.md", **values)


if __name__ == "__main__":
    write()
