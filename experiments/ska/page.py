"""docs/results/ska.md, from the files of results."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from experiments import pages
from experiments.ska.design import STAND_INS

BASELINES = ["SupLSTM", "SelfTrain", "KD", "CFL", "UHC", "SupKD", "SupUHC"]
_OURS = ["auto", "auto, no teachers", "labels alone", "perfect trust", "all labels"]


def read(results: Path) -> pd.DataFrame:
    """Our rows beside the paper's figures, with each stand-in marked and named as one."""
    rows = pages.read(results, "ska", STAND_INS)
    names = {name: f"{original} stand-in" for name, original in STAND_INS.items()}
    return rows.assign(stand_in=rows["dataset"].isin(names)).replace({"dataset": names})


def write(results: Path, docs: Path, name: str) -> None:
    rows = read(results / f"{name}.csv")
    rows["cell"] = rows["dataset"] + " " + rows["setting"]
    rows = rows.sort_values("table", kind="stable")
    paper = rows[~rows["method"].isin([*_OURS, "TC (hard)"])]
    ours, theirs = _by_cell(rows[~rows["stand_in"]])
    figures = pd.read_csv(results / f"{name}_figures.csv")
    times = pd.read_csv(results / f"{name}_time.csv")
    tables = {f"table_{number}": _table(paper[paper["table"] == number]) for number in range(1, 5)}
    pages.render(
        Path(__file__).with_name("page.md"),
        docs / f"{name}.md",
        **tables,
        name=name,
        seeds=rows["seeds"].min(),
        cells=len(ours),
        not_run=", ".join(sorted({"SYN", "PED", "HAR", "ELEC"} - set(rows["dataset"]))) or "none",
        tc=f"{100 * ours['TC'].mean():.1f}",
        published_tc=f"{100 * theirs['TC'].mean():.1f}",
        causes=_causes(results / "ska_causes.csv"),
        authors=pages.accuracy(results / "tc_authors.csv"),
        claims=_claims(ours, theirs),
        stand_in_claims=_claims(*_by_cell(rows[rows["stand_in"]])),
        gaps=_gaps(paper),
        hard=_table(rows[rows["method"].str.startswith("TC") & (rows["table"] == 2)]),
        figure_4=_figure(figures, docs, name, 4, "classes that the two teachers share"),
        figure_5=_figure(figures, docs, name, 5, "classes of teacher 2 (teacher 1 has 3)"),
        times=pages.markdown(
            times.assign(minutes=(times.pop("cpu_seconds") / 60).round(1)), index=False
        ),
    )


def distinct(cells: pd.DataFrame) -> pd.DataFrame:
    """Without Table 2's overlapping cells, which are Table 1's at 2%."""
    return cells[~cells.index.get_level_values("cell").str.endswith("overlapping")]


def _by_cell(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Our means and the paper's, with a row for each distinct cell and a column for each method."""
    ours, theirs = (
        distinct(pages.wide(rows, ["table", "cell"], "method", values)).reindex(
            columns=["TC", *BASELINES]
        )
        for values in ("mean", "published")
    )
    return ours, theirs


def _table(rows: pd.DataFrame) -> str:
    if rows.empty:
        return pages.NOT_RUN
    rows = rows.sort_values("method", key=lambda m: ~m.str.startswith("Teacher"), kind="stable")
    parts = (
        [rows]
        if rows["cell"].nunique() < 7
        else [r for _, r in rows.groupby("dataset", sort=False)]
    )
    return "\n\n".join(pages.markdown(pages.wide(part, "method", "cell")) for part in parts)


def _causes(path: Path) -> str:
    if not path.exists():
        return pages.NOT_RUN
    table = 100 * pd.read_csv(path, index_col=["dataset", "change"])
    return pages.markdown(table.map("{:.1f}".format).reset_index(), index=False)


def _claims(ours: pd.DataFrame, theirs: pd.DataFrame) -> str:
    """TC's lead over the best baseline of each cell, for each kind of cell."""
    kinds = {
        "overlapping teachers (Table 1)": "labels=",
        "disjoint teachers (Table 2)": "exclusive",
        "an overconfident teacher (Table 3)": "overconfident",
        "many teachers (Table 4)": "teachers=",
    }
    columns = {}
    for who, table in {"ours": ours, "paper": theirs}.items():
        lead = 100 * (table["TC"] - table[BASELINES].max(axis=1)).droplevel("table")
        leads = {kind: lead[lead.index.str.contains(word)] for kind, word in kinds.items()}
        leads = {kind: x for kind, x in leads.items() if len(x)}
        columns[f"cells that TC leads, {who}"] = {
            k: f"{(x > 0).sum()} of {len(x)}" for k, x in leads.items()
        }
        columns[f"mean lead, {who}"] = {kind: f"{x.mean():+.1f}" for kind, x in leads.items()}
    return pages.markdown(pd.DataFrame(columns))


def _gaps(rows: pd.DataFrame) -> str:
    """For each method and data set, the mean gap to the paper and the cells over 5 points off."""
    gaps = 100 * (rows["mean"] - rows["published"])
    methods = rows["method"].str.replace(r" \d", "s", regex=True)

    def describe(gap: pd.Series) -> str:
        return (
            f"{gap.mean():+.1f} ({(gap > 5).sum()} above, {(gap < -5).sum()} below, of {len(gap)})"
        )

    return pages.markdown(
        gaps.groupby([methods, rows["dataset"]], sort=False).agg(describe).unstack(sort=False)
    )


def _figure(rows: pd.DataFrame, docs: Path, name: str, number: int, label: str) -> str:
    rows = rows[rows["table"] == f"figure {number}"]
    if rows.empty:
        return pages.NOT_RUN
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    styles = {"Teacher 1": ":", "Teacher 2": ":", "SupLSTM": "--", "SelfTrain": "--"}
    for method in ["TC", "auto", *BASELINES, "Teacher 2"]:
        line = rows[rows["method"] == method]
        x = line["setting"].str.split("=").str[1].astype(int)
        width = 2.5 if method in ("TC", "auto") else 1.2
        axes.plot(
            x, 100 * line["mean"], styles.get(method, "-"), marker=".", lw=width, label=method
        )
    axes.set(xlabel=label, ylabel="test accuracy on SYN, %", xticks=x)
    figure.legend(loc="outside right center", frameon=False)
    return pages.save(figure, docs, f"{name}-{number}", f"Accuracy against the {label}")
