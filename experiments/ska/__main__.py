"""Regenerates the Teacher Coordinator paper's tables and figures, and docs/ska.md."""

import sys
import warnings

import pandas as pd

import kdjax
from experiments import options as command_line
from experiments import records
from experiments.datasets import SERIES, load_series
from experiments.ska import causes, contenders, design, results


def measure(cells: list[design.Cell], budget: design.Budget, devices: int | None) -> pd.DataFrame:
    """A row for each cell, method and seed."""
    tables = []
    for cell in cells:
        scores = [contenders.teacher_scores(cell, budget)]
        for name in contenders.CONTENDERS:
            if name != "TC (hard)" or cell.table == 2:
                scores.append(
                    contenders.scores(name, cell, cells, budget, devices).assign(method=name)
                )
        scores.append(contenders.labels_alone_scores(cell, budget))
        keys = {"table": cell.table, "dataset": cell.dataset, "setting": cell.setting}
        tables.append(pd.concat(scores).assign(**keys))
    return pd.concat(tables)


def main() -> None:
    parser = command_line.parser(__doc__, full="the authors' students and epochs: needs a GPU")
    parser.add_argument("--datasets", nargs="+", choices=SERIES, default=SERIES)
    warnings.filterwarnings("ignore", "Some teachers are disjoint")  # the paper means them to be
    with command_line.running(parser) as options:
        budget = design.authors_budget if options.full else design.default_budget
        budget = design.quick_budget if options.quick else budget
        runs = []
        for dataset in options.datasets:
            cells = [cell for cell in design.CELLS if cell.dataset == dataset]
            if options.quick:
                cells = [cell for cell in cells if cell.teachers in design.QUICK_TEACHERS[dataset]]
            try:
                load_series(dataset)
            except kdjax.InputError as error:
                print(f"{dataset} is not run: {error}", file=sys.stderr)
                continue
            runs.append(measure(cells, budget(dataset), options.devices))
            if dataset in ("SYN", "PED") and not (options.quick or options.full):
                path = options.results / "ska_causes.csv"
                records.update(causes.measure(dataset, options.devices), path, ["dataset"])
        if not runs:
            raise kdjax.InputError("No data set was found.")
        results.publish(pd.concat(runs), options)


if __name__ == "__main__":
    main()
