"""Choose settings on validation rows, retrain with those rows too, and score once on test rows."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import kdjax
from experiments.datasets import Rows, Windows
from experiments.sampling import Cut, few_labels, split_off
from experiments.ska.design import Budget

_VALIDATION = 0.1
_TEST = 0.2


class Parts(NamedTuple):
    """A TEST file cut 70/10/20, and the few training rows that keep their label."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    labelled: np.ndarray

    @property
    def pool(self) -> np.ndarray:
        return np.concatenate([self.train, self.validation])


def parts(data: Rows | Windows, ratio: float, seed: int) -> Parts:
    """All seeds share the validation rows, so no row that chose a setting is ever a test row."""
    cut = _by_person(data.people, seed) if isinstance(data, Windows) else _by_row(data.y, seed)
    labels = round(ratio * (len(cut.train) + len(cut.validation)))
    return Parts(*cut, few_labels(cut.train, data.y, labels, seed))


def _by_row(y: np.ndarray, seed: int) -> Cut:
    rest, validation = split_off(np.arange(len(y)), y, round(_VALIDATION * len(y)), seed=0)
    train, test = split_off(rest, y, round(_TEST * len(y)), seed)
    return Cut(train, validation, test)


def _by_person(people: np.ndarray, seed: int) -> Cut:
    everyone = np.random.default_rng(0).permutation(np.unique(people))
    validation, rest = np.split(everyone, [round(_VALIDATION * len(everyone))])
    # People are few, so they take turns to be tested.
    tested = round(_TEST * len(everyone))
    test, train = np.split(np.roll(rest, -seed * tested), [tested])
    return Cut(*(np.flatnonzero(np.isin(people, part)) for part in (train, validation, test)))


def evaluate(
    data: Rows | Windows,
    ratios: Sequence[float],
    budget: Budget,
    grid: Mapping[str, Any],
    **options: Any,
) -> pd.DataFrame:
    """A method's test accuracy for each label ratio and seed, with the settings it chose."""
    options |= {"model": budget.model, "batch_size": budget.batch_size, **budget.length}
    chosen = _choose(data, ratios, budget.seeds[0], grid, options)

    def pooled(ratio: float) -> Any:
        def split(seed: int) -> kdjax.Split:
            cut = parts(data, ratio, seed)
            return kdjax.Split(cut.pool, cut.labelled)

        return split

    scores = []
    for setting in dict.fromkeys(chosen.values()):
        splits: Any = {ratio: pooled(ratio) for ratio in ratios if chosen[ratio] == setting}
        result = kdjax.sweep(
            data.x, data.y, splits=splits, seeds=budget.seeds, **dict(setting), **options
        )
        for run in result.table.itertuples():
            test = parts(data, run.split, run.seed).test
            score = result.student(run).evaluate(data.x[test], data.y[test])["accuracy"]
            scores.append((run.split, run.seed, score, " ".join(f"{k}={v}" for k, v in setting)))
    return pd.DataFrame(scores, columns=["ratio", "seed", "accuracy", "chosen"])


def _choose(
    data: Rows | Windows,
    ratios: Sequence[float],
    seed: int,
    grid: Mapping[str, Any],
    options: dict[str, Any],
) -> dict[float, tuple[tuple[str, Any], ...]]:
    if all(len(values) == 1 for values in grid.values()):
        return dict.fromkeys(ratios, tuple((name, values[0]) for name, values in grid.items()))
    cuts = {ratio: parts(data, ratio, seed) for ratio in ratios}
    splits: Any = {
        ratio: kdjax.Split(c.train, c.labelled, c.validation) for ratio, c in cuts.items()
    }
    result = kdjax.sweep(data.x, data.y, splits=splits, seeds=[seed], grid=grid, **options)
    # Retraining has no validation rows to stop on, so a setting is judged at its last step.
    last = result.history.groupby("run")[["val_accuracy", "val_log_loss"]].last()
    runs = result.table[["split", *grid]].join(last)[~result.table["diverged"]]
    runs = runs.sort_values(["val_accuracy", "val_log_loss"], ascending=[False, True])
    best = runs.groupby("split").head(1).set_index("split")[list(grid)].to_dict("index")
    return {ratio: tuple(best[ratio].items()) for ratio in ratios}
