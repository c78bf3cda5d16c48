"""Takes runs through their stages: sorts them by compilation, and lays them out in groups."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from kdjax.errors import InputError
from kdjax.training.group import train_group
from kdjax.training.layout import Layout, plan
from kdjax.training.optimizer import Optimizer
from kdjax.training.program import Feeder, Lane, Program, Tables
from kdjax.training.progress import Progress
from kdjax.training.resident import Resident, Shared
from kdjax.training.runs import Job, Outcome, Run, compilation_key, prepare_jobs
from kdjax.training.stage import Data
from kdjax.training.stream import Stream, Transform

_CHUNK = 50


@dataclasses.dataclass
class Engine:
    """Trains runs that share `data`.

    Attributes:
        transform: If given, batches are made on the host and go through it.
        initial_variables: Weights to start from, wherever their names and shapes fit a model's.
    """

    data: Data
    optimizer: Optimizer
    metric: str
    devices: Sequence[Any]
    bar: Progress
    transform: Transform | None = None
    initial_variables: Any = None
    _on_devices: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def train(self, runs: Sequence[Run]) -> list[Outcome]:
        outcomes = [Outcome() for _ in runs]
        for index in range(max(len(run.stages) for run in runs)):
            alike = defaultdict(list)
            for job in prepare_jobs(runs, outcomes, index):
                alike[compilation_key(job)].append(job)
            self.bar.start(index, sum(job.steps for jobs in alike.values() for job in jobs))
            for jobs in alike.values():
                self._train_alike(jobs)
        return outcomes

    def _train_alike(self, jobs: list[Job]) -> None:
        """Trains jobs that differ only in numbers, with one compilation."""
        program = self._program(jobs)
        layout = program.layout
        tables, table_of = _tables(jobs)
        shared = self._shared(layout, tables)
        jobs = sorted(jobs, key=lambda job: -job.steps)  # a group lasts as long as its longest
        with ThreadPoolExecutor(1) as thread:
            for start in range(0, len(jobs), layout.group_size):
                group = jobs[start : start + layout.group_size]
                padded = group + group[-1:] * (layout.group_size - len(group))
                lanes = _stack([_lane(job, table_of[id(job.targets)]) for job in padded])
                feeder: Feeder = (
                    Stream(program, lanes, shared, self.transform, thread)
                    if self.transform
                    else Resident(program, lanes, shared)
                )
                states = feeder.start()
                if (variables := self._first_variables(padded, states.variables)) is not None:
                    states = states._replace(variables=layout.per_run(variables))
                train_group(group, program, feeder, states, self.metric, self.bar)

    def _program(self, jobs: Sequence[Job]) -> Program:
        model = jobs[0].model
        batch_size = min(jobs[0].run.batch_size, max(len(job.positions) for job in jobs))
        batch_shape = (batch_size, *self.data.rows.values.shape[1:])
        layout = plan(model, batch_shape, len(jobs), self.devices)
        epoch = max((job.epoch for job in jobs if job.validation), default=None)
        if self.transform or layout.loop == "host":
            chunk = 1
        elif layout.loop == "counted" or epoch is None:
            chunk = _CHUNK
        else:  # A fixed loop pays for the steps that it masks, so it divides an epoch evenly.
            chunk = math.ceil(epoch / math.ceil(epoch / (2 * _CHUNK)))
        return Program(model, self.optimizer, batch_size, chunk, layout)

    def _shared(self, layout: Layout, tables: Tables) -> Shared:
        data = (self.data.rows, self.data.answers)
        if self.transform:
            return Shared(*data, tables)
        if layout.mesh not in self._on_devices:
            self._on_devices = {layout.mesh: layout.shared(data)}
        return Shared._make((*self._on_devices[layout.mesh], layout.shared(tables)))

    def _first_variables(self, jobs: Sequence[Job], fresh: Any) -> Any:
        """What takes the place of the `fresh` random weights, if anything."""
        if jobs[0].stage.warm_start:
            return _stack([job.outcome.stages[-1].variables for job in jobs])
        if self.initial_variables is None:
            return None
        given = dict(jax.tree.leaves_with_path(self.initial_variables))
        fitting = {
            path: np.broadcast_to(np.asarray(given[path], leaf.dtype), leaf.shape)
            for path, leaf in jax.tree.leaves_with_path(fresh)
            if path in given and np.shape(given[path]) == leaf.shape[1:]
        }
        if not fitting:
            raise InputError("initial_variables has no array with a name and shape of the model's.")
        return jax.tree.map_with_path(fitting.get, fresh)


def _tables(jobs: Sequence[Job]) -> tuple[Tables, dict[int, int]]:
    """The jobs' distinct targets, and each one's place among them."""
    distinct = {id(job.targets): job for job in jobs}
    size = max(len(job.run.problem.labels) for job in jobs)

    def table(job: Job) -> Tables:
        problem, padded = job.run.problem, np.resize(job.positions, size)
        whole = Tables(problem._index, problem.labels, job.targets.arrays)
        return jax.tree.map(lambda x: np.asarray(x)[padded], whole)

    tables = _stack([table(job) for job in distinct.values()])
    return tables, {key: index for index, key in enumerate(distinct)}


def _lane(job: Job, table: int) -> Lane:
    return Lane(
        stage=jax.tree.map(lambda x: np.float32(x) if np.ndim(x) == 0 else x, job.stage),
        seed=np.uint32(job.run.seed),
        stage_index=np.int32(len(job.outcome.stages)),
        learning_rate=np.float32(job.run.learning_rate),
        steps=np.int32(job.steps),
        scaling=job.run.problem.scaling,
        table=np.int32(table),
        num_rows=np.int32(len(job.positions)),
    )


def _stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
