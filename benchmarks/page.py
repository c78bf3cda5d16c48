"""Writes docs/speed.md from the files in benchmarks/results."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmarks import tables
from benchmarks.cases import AGREEMENT
from benchmarks.workloads import PAPER_SHAPES, TARGETS, WORKLOADS
from experiments import pages
from experiments.options import CHECKOUT

_UNMEASURED = "Unmeasured."
_PEAK_FLOPS = 67e12  # an H100's or H200's float32 rate, from the datasheet


def _number(value: float) -> str:
    return "" if pd.isna(value) else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _table(steps: pd.DataFrame | None, column: str) -> str:
    if steps is None:
        return _UNMEASURED
    timed = steps[steps["contender"] != AGREEMENT]
    table = timed.pivot(index=["contender", "runs"], columns="workload", values=column)
    table = table.reindex(columns=list(WORKLOADS)).dropna(how="all").map(_number)
    return pages.markdown(table.reset_index(), index=False)


def _setup(steps: pd.DataFrame | None) -> str:
    if steps is None:
        return "**The benchmark has not been run on this platform**, so its code there is untested."
    checks = steps[steps["contender"] == AGREEMENT]
    return (
        f"{checks['hardware'].dropna().iloc[0]}. From the same weights, the contenders' mean "
        f"losses over ten steps differ by at most {checks['loss_gap'].max():.0e}, relatively."
    )


def _ratio(value: float) -> str:
    return "unmeasured" if np.isnan(value) else f"{_number(value)}×"


def _times(steps: pd.DataFrame | None) -> pd.Series:
    if steps is None:
        return pd.Series()
    return steps.set_index(["workload", "contender", "runs"])["microseconds"]


def _targets(platforms: dict[str, pd.DataFrame | None]) -> str:
    rows: dict[tuple[str, int, str], list[str]] = {}
    for platform, name, runs, rival, rival_runs, goal in TARGETS:
        times = _times(platforms[platform])
        ratio = times.get((name, rival, rival_runs), np.nan) / times.get(
            (name, "kdjax", runs), np.nan
        )
        text = f"{name} {_ratio(ratio)} ({'**missed** ' * int(ratio < goal)}{goal}×)"
        rows.setdefault((platform.upper(), runs, rival), []).append(text)
    columns = ["", "runs", "against", "speed-up (target)"]
    table = pd.DataFrame([(*key, ", ".join(texts)) for key, texts in rows.items()], columns=columns)
    return pages.markdown(table, index=False)


def _floor(steps: pd.DataFrame | None) -> str:
    table = {}
    for name in (*PAPER_SHAPES, "ICU"):
        floor = 1e6 * WORKLOADS[name].lstm_flops() / _PEAK_FLOPS
        ours = _times(steps).get((name, "kdjax", 256), np.nan)
        table[name] = {"floor, µs": _number(floor), "kdjax over it": _ratio(ours / floor)}
    return pages.markdown(pd.DataFrame(table))


def _plot(platforms: dict[str, pd.DataFrame | None]) -> str:
    measured = {name: steps for name, steps in platforms.items() if steps is not None}
    figure = Figure(figsize=(8, 2.8 * len(measured)), layout="constrained")
    panels = figure.subplots(len(measured), squeeze=False)[:, 0]
    colours = {"kdjax": "C0", "Flax": "C2", "PyTorch eager": "C1", "PyTorch graph": "C3"}
    for axes, (platform, steps) in zip(panels, measured.items(), strict=True):
        runs = 256 if platform == "gpu" else 32
        shown = steps[(steps["runs"] == runs) | steps["contender"].str.endswith(("eager", "graph"))]
        times = shown.pivot(index="workload", columns="contender", values="microseconds")
        times = times.reindex(list(WORKLOADS))
        palette = [colours.get(contender, "C4") for contender in times]
        times.plot.bar(ax=axes, logy=True, rot=0, width=0.8, color=palette, xlabel="")
        hardware = steps["hardware"].dropna().iloc[0]
        axes.set(title=f"{runs} runs on {hardware}", ylabel="µs a run and step")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return pages.save(
        figure, CHECKOUT / "docs", "speed", "Time for one step of one run; lower is faster"
    )


def _sweeps(table: pd.DataFrame) -> str:
    shown = table[["sweep", "hardware", "runs"]].copy()
    shown["PyTorch eager, s"] = table["torch_seconds"].map(_number)
    for state in ("cold", "warm"):
        ours = table[f"kdjax_{state}_seconds"]
        ratio = (table["torch_seconds"] / ours).map("{:.1f}×".format)
        shown[f"kdjax {state}, s"] = ours.map(_number) + " (" + ratio + ")"
    shown["PyTorch runs timed"] = table["torch_runs_timed"]
    accuracies = table[["torch_accuracy", "kdjax_accuracy"]].map("{:.3f}".format)
    shown["accuracy, PyTorch / kdjax"] = accuracies.agg(" / ".join, axis=1)
    return pages.markdown(shown, index=False)


def _growth(table: pd.DataFrame) -> str:
    shown = pd.DataFrame({"method": table["method"].map("`{}`".format)})
    shown["sweep"] = ("10× the " + table["grown"]).replace(
        {"10× the floor": "floor", "10× the nothing": "base"}
    )
    grown = shown["sweep"].str.startswith("10×")
    for column, title in {"seconds": "seconds", "peak_megabytes": "peak megabytes"}.items():
        by_case = table.pivot(index="method", columns="grown", values=column)
        floor, base = (table["method"].map(by_case[case]) for case in ("floor", "nothing"))
        ratios = ((table[column] - floor) / (base - floor)).map(" ({:.1f}×)".format)
        shown[title] = table[column].map(_number) + ratios.where(grown, "")
    return (
        f"{pages.markdown(shown, index=False)}\n\nOne measurement each, on {table['hardware'][0]}. "
        f"The imports alone take {table['idle_megabytes'].min():.0f} MB."
    )


def _saving(table: pd.DataFrame) -> str:
    (row,) = table.itertuples()
    return (
        f"A sweep of {row.runs} runs of the MLP above took {row.seconds:.0f} s on {row.hardware}. "
        f"Hashing its data and {row.saves} saves took {row.saving_seconds:.1f} s of that, or "
        f"**{row.saving_seconds / row.seconds:.1%}**, and left {row.megabytes:.0f} MB. "
        f"With no checkpoint it took {row.seconds_without:.0f} s."
    )


def _kills(table: pd.DataFrame) -> str:
    counts = table.groupby("moment", sort=False).agg(
        **{
            "kills": ("identical", "size"),
            "after a first save": ("share_saved", lambda shares: (shares > 0).sum()),
            "left half a save": ("half_a_save", "sum"),
            "identical on resuming": ("identical", "sum"),
        }
    )
    return (
        f"A `kdjax sweep` of eight TC runs, {table['unbroken_seconds'][0]:.0f} s long, is killed "
        "with SIGKILL and run again. Its table, its student and every run's weights and curves "
        f"are compared with an unbroken sweep's, bit for bit.\n\n{pages.markdown(counts)}"
    )


def _hosts(table: pd.DataFrame) -> str:
    shown = table[["signal", "host"]].copy()
    shown["the other ended after, s"] = table["other_ended_seconds"].map("{:.1f}".format)
    shown["identical"] = table["identical"].map({True: "yes", False: "no"})
    return pages.markdown(shown, index=False)


def write() -> None:
    platforms = {platform: tables.read(f"steps-{platform}") for platform in ("gpu", "cpu")}
    values = {}
    for platform, steps in platforms.items():
        values[f"{platform}_setup"] = _setup(steps)
        for column in ("microseconds", "compile_seconds", "peak_megabytes"):
            values[f"{platform}_{column}"] = _table(steps, column)
    for name, show in {
        "sweeps": _sweeps,
        "cold-start": lambda table: pages.markdown(table, index=False),
        "growth": _growth,
        "saving": _saving,
        "kills": _kills,
        "hosts": _hosts,
    }.items():
        table = tables.read(name)
        values[name.replace("-", "_")] = _UNMEASURED if table is None else show(table)
    pages.render(
        Path(__file__).with_name("page.md"),
        CHECKOUT / "docs" / "speed.md",
        **values,
        targets=_targets(platforms),
        plot=_plot(platforms),
        floor=_floor(platforms["gpu"]),
    )


if __name__ == "__main__":
    write()
