"""One teacher and one target domain, on which methods are compared."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

import kdjax
from experiments import cells
from experiments.datasets import Rows
from experiments.sampling import Cut, few_labels
from kdjax.methods import Method


@dataclasses.dataclass
class Task:
    """Every method gets the same rows, student and `training`; validation rows choose the epoch.

    Attributes:
        name: Names the cached results, together with `recipe`.
        recipe: Whatever else decides them.
        train_teacher: Called only if needed.
        cuts: The target rows of each seed.
        training: Options of `kdjax.sweep`.
        scores: Those of `Student.evaluate` to report, or "omitted_recall": the accuracy on the
            classes that the teacher lacks.
        labelled: The share of the training rows that keep their label.
    """

    name: str
    recipe: object
    train_teacher: Callable[[], kdjax.Student]
    data: Rows
    cuts: dict[int, Cut]
    training: dict[str, Any]
    scores: tuple[str, ...] = ("accuracy",)
    labelled: float = 1.0

    @functools.cached_property
    def _teacher(self) -> kdjax.Student:
        return self.train_teacher()

    @functools.cached_property
    def _answers(self) -> pd.DataFrame:
        return pd.DataFrame(self._teacher.predict_proba(self.data.x), columns=self._teacher.classes)

    def teacher_alone(self) -> pd.DataFrame:
        def compute() -> pd.DataFrame:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The student has no class")
                scores = [self._scores(self._teacher, seed) for seed in self.cuts]
            return pd.concat(scores)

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
        return pd.concat(
            self._scores(result.student(index), run["seed"]).assign(**run[list(grid)])
            for index, run in runs.iterrows()
        )

    def _split(self, seed: int) -> kdjax.Split:
        train, validation, _ = self.cuts[seed]
        labelled = few_labels(train, self.data.y, round(self.labelled * len(train)), seed)
        return kdjax.Split(train, labelled, validation)

    def _scores(self, student: kdjax.Student, seed: int) -> pd.DataFrame:
        test = self.cuts[seed].test
        x, y, answers = self.data.x[test], self.data.y[test], self._answers.iloc[test]
        scores = student.evaluate(x, y, by=np.isin(y, self._teacher.classes))
        if omitted := scores["subgroups"].get(False):
            scores["omitted_recall"] = omitted["accuracy"]
        # The paper's agreement is over all classes, and `evaluate`'s over the teacher's own.
        scores["agreement"] = np.mean(student.predict(x) == answers.idxmax(axis=1))
        values = [scores[name] for name in self.scores]
        return pd.DataFrame({"seed": seed, "metric": self.scores, "value": values})


def compare(
    task: Task, methods: Mapping[str, Method], only: Collection[str], **keys: Any
) -> pd.DataFrame:
    """The teacher and the methods named in `only`: a row a seed and metric, with `keys`."""
    tables = {"SH": task.teacher_alone()} | {
        name: task.train(m) for name, m in methods.items() if name in only
    }
    return pd.concat(table.assign(method=name, **keys) for name, table in tables.items())
