"""One teacher and one target domain, on which methods are compared."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn import metrics

import kdjax
from experiments import cells
from experiments.datasets import Rows
from experiments.sampling import Cut, few_labels
from kdjax.methods import Method

#: Scores from the true classes and the student's and teacher's probabilities, as DataFrames.
Measure = Callable[[np.ndarray, pd.DataFrame, pd.DataFrame], dict[str, float]]


def accuracy(y: np.ndarray, student: pd.DataFrame, teacher: pd.DataFrame) -> dict[str, float]:
    return {"accuracy": metrics.accuracy_score(y, student.idxmax(axis=1))}


@dataclasses.dataclass
class Task:
    """Every method gets the same rows, student and `training`; validation rows choose the epoch.

    Attributes:
        name: Names the cached results, together with `recipe`.
        recipe: Whatever else decides them.
        train_teacher: Gives anything with `predict_proba` and `classes`. Called only if needed.
        cuts: The target rows of each seed.
        training: Options of `kdjax.sweep`.
        labelled: The share of the training rows that keep their label.
    """

    name: str
    recipe: object
    train_teacher: Callable[[], Any]
    data: Rows
    cuts: dict[int, Cut]
    training: dict[str, Any]
    measure: Measure = accuracy
    labelled: float = 1.0

    @functools.cached_property
    def _teacher(self) -> Any:
        return self.train_teacher()

    @functools.cached_property
    def _answers(self) -> pd.DataFrame:
        return _probabilities(self._teacher, self.data.x)

    def teacher_alone(self) -> pd.DataFrame:
        def compute() -> pd.DataFrame:
            tests = {seed: self._answers.iloc[cut.test] for seed, cut in self.cuts.items()}
            return pd.DataFrame(row for seed in tests for row in self._scores(seed, tests[seed]))

        return cells.cell(f"SH on {self.name}", (self.recipe, list(self.cuts)), compute)

    def train(
        self,
        method: Method,
        grid: Mapping[str, Any] | None = None,
        *,
        choose: bool = True,
        taught: bool = True,
    ) -> pd.DataFrame:
        """Test scores of each seed's best point of `grid` on validation, or of every point.

        Unless it is `taught`, the method gets no teacher.
        """
        options = (method, grid or {}, choose, taught)
        recipe = (self.recipe, list(self.cuts), self.labelled, options, cells.version(method))
        compute = functools.partial(self._train, *options)
        return cells.cell(f"{method.name} on {self.name}", recipe, compute)

    def _train(
        self, method: Method, grid: Mapping[str, Any], choose: bool, taught: bool
    ) -> pd.DataFrame:
        teacher = (
            kdjax.Teacher.from_jax(self._teacher)
            if "augment" in self.training
            else kdjax.Teacher.from_probs(self._answers)
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Skipped \d+ of")
            result = kdjax.sweep(
                *self.data,
                teachers=[teacher] if taught else [],
                method=method,
                grid=grid,
                seeds=self.cuts,
                splits={"target": self._split},
                **self.training,
            )
        runs = result.table
        if choose:
            score = f"val_{self.training.get('metric', 'accuracy')}"
            runs = runs.loc[runs.groupby("seed")[score].idxmax()]
        rows = []
        for index, run in runs.iterrows():
            probs = _probabilities(result.student(index), self.data.x[self.cuts[run["seed"]].test])
            rows += [dict(run[list(grid)]) | row for row in self._scores(run["seed"], probs)]
        return pd.DataFrame(rows)

    def _split(self, seed: int) -> kdjax.Split:
        train, validation, _ = self.cuts[seed]
        labelled = few_labels(train, self.data.y, round(self.labelled * len(train)), seed)
        return kdjax.Split(train, labelled, validation)

    def _scores(self, seed: int, probs: pd.DataFrame) -> list[dict[str, Any]]:
        test = self.cuts[seed].test
        scores = self.measure(self.data.y[test], probs, self._answers.iloc[test])
        return [{"seed": seed, "metric": name, "value": value} for name, value in scores.items()]


def _probabilities(classifier: Any, x: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(classifier.predict_proba(x), columns=list(classifier.classes))


def compare(
    task: Task, methods: Mapping[str, Method], only: Collection[str], **keys: Any
) -> pd.DataFrame:
    """The teacher and the methods named in `only`: a row a seed and metric, with `keys`."""
    tables = {"SH": task.teacher_alone()} | {
        name: task.train(m) for name, m in methods.items() if name in only
    }
    return pd.concat(table.assign(method=name, **keys) for name, table in tables.items())
