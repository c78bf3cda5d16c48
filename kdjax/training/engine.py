"""Takes runs through their stages: sorts them by compilation, and lays them out in groups."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import jax

from kdjax.checkpoint.journal import Journal
from kdjax.progress import Progress
from kdjax.training import lanes
from kdjax.training.group import Group
from kdjax.training.layout import plan, without_kernel
from kdjax.training.optimizer import Optimizer
from kdjax.training.outcomes import settle
from kdjax.training.program import Feeder, Program, Shared
from kdjax.training.resident import Resident
from kdjax.training.runs import Job, Outcome, Run, compilation_key, prepare_jobs
from kdjax.training.stage import Data
from kdjax.training.stream import Stream, Transform

_CHUNK = 50
_STREAMED_BYTES = 2**25


@dataclasses.dataclass
class Engine:
    """Trains runs that share `data`, or this host's share of them, from where `journal` has them.

    Attributes:
        data_parallel: Divides a lone run's batches among the devices, however small they are.
        transform: If given, batches are made on the host and go through it.
        initial_variables: Weights to start from, wherever their names and shapes fit a model's.
    """

    data: Data
    optimizer: Optimizer
    metric: str
    devices: Sequence[Any]
    bar: Progress
    journal: Journal
    data_parallel: bool = False
    transform: Transform | None = None
    initial_variables: Any = None
    _on_devices: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def train(self, runs: Sequence[Run]) -> list[Outcome]:
        outcomes, journal = [Outcome() for _ in runs], self.journal
        for index in range(max(len(run.stages) for run in runs)):
            alike = defaultdict(list)
            for job in prepare_jobs(runs, outcomes, index, journal.shelf):
                alike[compilation_key(job)].append(job)
            # A group lasts as long as its longest run.
            kinds = [sorted(jobs, key=lambda job: -job.steps) for jobs in alike.values()]
            ordered = list(itertools.chain(*kinds))
            share = ordered[journal.hosts.index :: journal.hosts.count]
            left = {job.key for job in share} - journal.finished.keys()
            total = sum(job.steps for job in share)
            self.bar.start(index, total, sum(job.steps for job in share if job.key not in left))
            for jobs in kinds:
                if own := [job for job in jobs if job.key in left]:
                    self._train_alike(own, jobs)
            journal.gather([job.key for job in ordered])
            for jobs in kinds:
                settle(jobs, journal.finished, self.metric)
        return outcomes

    def _train_alike(self, own: list[Job], alike: list[Job]) -> None:
        """Trains `own` with one compilation, the same whichever of `alike` they are."""
        program, feed = self._prepare(alike)
        layout, journal = program.layout, self.journal
        checks = max(math.ceil(job.steps / job.check_interval) for job in alike)
        with ThreadPoolExecutor(1) as thread:
            for start in range(0, len(own), layout.group_size):
                jobs = own[start : start + layout.group_size]
                padded = jobs + jobs[-1:] * (layout.group_size - len(jobs))
                feeder = feed(padded, thread)
                states = feeder.start()
                first = lanes.first_variables(padded, states.variables, self.initial_variables)
                if first is not None:
                    states = states._replace(variables=layout.per_run(first))
                group = Group(jobs, program, feeder, states, metric=self.metric, most_checks=checks)
                group.restore([journal.running.get(job.key) for job in jobs])
                with journal.uninterrupted():
                    for steps in group.train():
                        self.bar.advance(steps)
                        journal.pause(group.running)
                    journal.record(group.finished())
                del feeder, states, first, group  # before the next group takes its memory

    def _prepare(
        self, jobs: Sequence[Job]
    ) -> tuple[Program, Callable[[Sequence[Job], Executor], Feeder]]:
        """The program of `jobs`, and a way to feed a group of them."""
        model, data = jobs[0].model, (self.data.rows, self.data.answers)
        batch_size = min(jobs[0].run.batch_size, max(len(job.positions) for job in jobs))
        batch_shape = (batch_size, *self.data.rows.values.shape[1:])
        share = math.ceil(len(jobs) / self.journal.hosts.count)
        layout = plan(model, batch_shape, share, self.devices, data_parallel=self.data_parallel)

        tables = lanes.GroupTables(jobs, layout.group_size)
        streams = self.transform is not None or not layout.has_room_for((data, tables))
        chunk = 1 if self.transform else _chunk(jobs, layout.loop)
        if streams:
            row_bytes = sum(x.nbytes // len(x) for x in jax.tree.leaves(data))
            room = _STREAMED_BYTES // (layout.group_size * batch_size * row_bytes)
            chunk = max(1, min(chunk, room))
        elif layout.mesh not in self._on_devices:
            self._on_devices.clear()
            self._on_devices[layout.mesh] = layout.shared(data)
        if layout.data_parallel:
            model = without_kernel(model)
        program = Program(model, self.optimizer, batch_size, chunk, layout)

        def feed(group: Sequence[Job], thread: Executor) -> Feeder:
            if streams:
                numbers, table = tables.of(group)
                return Stream(program, numbers, Shared(*data, table), self.transform, thread)
            numbers, table = tables.of(group, place=layout.shared)
            rows, answers = self._on_devices[layout.mesh]
            return Resident(program, numbers, Shared(rows, answers, table))

        return program, feed


def _chunk(jobs: Sequence[Job], loop: str) -> int:
    """The most steps in a compiled call."""
    epoch = max((job.epoch for job in jobs if job.validation), default=None)
    if loop == "host":
        return 1
    if loop == "counted" or epoch is None:
        return _CHUNK
    # A fixed loop pays for the steps that it masks, so it divides an epoch evenly.
    return math.ceil(epoch / math.ceil(epoch / (2 * _CHUNK)))
