"""From jobs to the arrays that a group of them trains on."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from kdjax.errors import InputError
from kdjax.training.program import Lane, Tables
from kdjax.training.runs import Job


class GroupTables:
    """The lanes and tables of any group of `jobs`, in shapes that are the same for all groups.

    If the jobs have few distinct targets, all groups share them. Otherwise each brings its own.
    """

    def __init__(self, jobs: Sequence[Job], group_size: int):
        distinct = {id(job.targets): job for job in jobs}
        self._common = distinct if len(distinct) <= group_size else None
        self._size = max(len(job.run.problem.labels) for job in jobs)
        self._placed: Tables | None = None
        position = sum(x.nbytes for x in jax.tree.leaves(tables(jobs[:1], 1)))
        self.nbytes = min(len(distinct), group_size) * self._size * position

    def of(
        self, group: Sequence[Job], place: Callable[[Tables], Tables] = lambda tables: tables
    ) -> tuple[Lane, Tables]:
        if self._common is None:
            own = place(tables(group, self._size))
            return stack([lane(job, table) for table, job in enumerate(group)]), own
        if self._placed is None:
            self._placed = place(tables(list(self._common.values()), self._size))
        number = {key: table for table, key in enumerate(self._common)}
        return stack([lane(job, number[id(job.targets)]) for job in group]), self._placed


def tables(jobs: Sequence[Job], size: int) -> Tables:
    """Each job's rows, labels and targets, repeated up to `size` positions."""

    def table(job: Job) -> Tables:
        problem, padded = job.run.problem, np.resize(job.positions, size)
        whole = Tables(problem._index, problem.labels, job.targets.arrays)
        return jax.tree.map(lambda x: np.asarray(x)[padded], whole)

    return stack([table(job) for job in jobs])


def lane(job: Job, table: int) -> Lane:
    return Lane(
        stage=jax.tree.map(lambda x: np.float32(x) if np.ndim(x) == 0 else x, job.stage),
        seed=np.uint32(job.run.seed),
        stage_index=np.int32(job.stage_index),
        learning_rate=np.float32(job.run.learning_rate),
        steps=np.int32(job.steps),
        scaling=job.run.problem.scaling,
        table=np.int32(table),
        num_rows=np.int32(len(job.positions)),
    )


def first_variables(jobs: Sequence[Job], fresh: Any, initial_variables: Any) -> Any:
    """What takes the place of the `fresh` random weights, if anything."""
    if jobs[0].stage.warm_start:
        return stack([job.outcome.stages[-1].variables for job in jobs])
    if initial_variables is None:
        return None
    given = dict(jax.tree.leaves_with_path(initial_variables))
    fitting = {
        path: np.broadcast_to(np.asarray(given[path], leaf.dtype), leaf.shape)
        for path, leaf in jax.tree.leaves_with_path(fresh)
        if path in given and np.shape(given[path]) == leaf.shape[1:]
    }
    if not fitting:
        raise InputError("initial_variables has no array with a name and shape of the model's.")
    return jax.tree.map_with_path(fitting.get, fresh)


def stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
