"""Takes runs through their stages, a group at a time."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from kdjax.training import optimizer as optimizers
from kdjax.training import resident, validation
from kdjax.training.layout import Layout, plan
from kdjax.training.progress import Progress
from kdjax.training.runs import Job, Outcome, Run, compilation_key, prepare_jobs
from kdjax.training.stage import Data
from kdjax.training.trained import Trained

_CHUNK = 50
_MOST_CHECKS = 100


@dataclasses.dataclass
class Engine:
    """Trains runs that share `data`."""

    data: Data
    optimizer: optimizers.Optimizer
    metric: str
    devices: Sequence[Any]
    progress: Progress
    _on_device: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def train(self, runs: Sequence[Run]) -> list[Outcome]:
        outcomes = [Outcome() for _ in runs]
        for index in range(max(len(run.stages) for run in runs)):
            alike = defaultdict(list)
            for job in prepare_jobs(runs, outcomes, index):
                alike[compilation_key(job)].append(job)
            self.progress.start(index, sum(job.steps for jobs in alike.values() for job in jobs))
            for jobs in alike.values():
                self._train_alike(jobs)
        return outcomes

    def _train_alike(self, jobs: list[Job]) -> None:
        """Trains jobs that differ only in numbers, with one compilation."""
        model = jobs[0].model
        batch_size = min(jobs[0].run.batch_size, max(len(job.positions) for job in jobs))
        batch_shape = (batch_size, *self.data.rows.values.shape[1:])
        layout = plan(model, batch_shape, len(jobs), self.devices)
        epoch = max((job.epoch for job in jobs if job.validation), default=None)
        program = resident.Program(model, self.optimizer, batch_size, _chunk(layout, epoch), layout)

        if layout.mesh not in self._on_device:
            self._on_device = {layout.mesh: layout.shared((self.data.rows, self.data.answers))}
        tables, table_of = _tables(jobs)
        rows, answers = self._on_device[layout.mesh]
        feed = resident.Feed(rows, answers, layout.shared(tables))

        jobs = sorted(jobs, key=lambda job: -job.steps)  # a group lasts as long as its longest
        for start in range(0, len(jobs), layout.group_size):
            self._train_group(jobs[start : start + layout.group_size], program, feed, table_of)

    def _train_group(
        self,
        jobs: list[Job],
        program: resident.Program,
        feed: resident.Feed,
        table_of: dict[int, int],
    ) -> None:
        layout = program.layout
        padded = jobs + jobs[-1:] * (layout.group_size - len(jobs))
        lanes = layout.per_run(_stack([_lane(job, table_of[id(job.targets)]) for job in padded]))
        states = resident.start(program, lanes, feed)
        if jobs[0].stage.warm_start:
            weights = _stack([job.outcome.stages[-1].variables for job in padded])
            states = states._replace(variables=layout.per_run(weights))

        steps = np.array([job.steps for job in padded])
        held = [job.validation for job in padded]
        best, done, history = None, 0, []
        for check in _checks(jobs):
            losses, before = [], np.minimum(done, steps)
            while done < check:
                count = min(program.chunk, check - done)
                states, loss = resident.advance(program, states, lanes, feed, np.int32(count))
                losses.append(loss)
                # Staying one chunk ahead keeps the device busy, and the bar and Ctrl-C prompt.
                jax.block_until_ready(losses[-2:-1])
                self.progress.advance(np.clip(steps[: len(jobs)] - done, 0, count).sum())
                done += count
            now = np.minimum(done, steps)
            scores = validation.score(
                program, states.variables, lanes, feed.rows, held, self.metric
            )
            latest = validation.Best((states.variables, states.extra), now, scores)
            best = validation.keep_best(best, latest, self.metric) if any(held) else latest
            loss = np.sum(jax.device_get(losses), 0) / np.maximum(now - before, 1)
            history.append((now > before, {"step": now, "train_loss": loss, **_prefixed(scores)}))

        assert best is not None
        weights = jax.device_get(best.weights)
        for lane, job in enumerate(jobs):
            variables, extra = jax.tree.map(_pick(lane), weights)
            outcome = job.outcome
            outcome.stages.append(Trained(program.model, variables, job.run.problem.scaling, extra))
            outcome.history = [_row(record, lane) for moved, record in history if moved[lane]]
            outcome.best_step = int(best.step[lane])
            outcome.scores = _row(_prefixed(best.scores), lane)
            outcome.targets = job.targets
            watched = [record["train_loss"] for record in outcome.history]
            watched += jax.tree.leaves((variables, extra))
            outcome.diverged = not all(np.isfinite(values).all() for values in watched)


def _chunk(layout: Layout, epoch: int | None) -> int:
    """Steps in one compiled call. A fixed loop is sized so that validation wastes none."""
    if layout.loop == "host":
        return 1
    if layout.loop == "counted" or epoch is None:
        return _CHUNK
    return math.ceil(epoch / math.ceil(epoch / (2 * _CHUNK)))


def _checks(jobs: Sequence[Job]) -> list[int]:
    """The steps after which a group reports: whole epochs of its longest run, if it validates."""
    longest = max(jobs, key=lambda job: job.steps)
    unit = longest.epoch if any(job.validation for job in jobs) else 4 * _CHUNK
    interval = unit * math.ceil(longest.steps / unit / _MOST_CHECKS)
    return [*range(interval, longest.steps, interval), longest.steps]


def _tables(jobs: Sequence[Job]) -> tuple[resident.Tables, dict[int, int]]:
    distinct = {id(job.targets): job for job in jobs}
    size = max(len(job.run.problem.labels) for job in jobs)

    def table(job: Job) -> resident.Tables:
        problem, padded = job.run.problem, np.resize(job.positions, size)
        whole = resident.Tables(problem._index, problem.labels, job.targets.arrays)
        return jax.tree.map(lambda x: np.asarray(x)[padded], whole)

    tables = _stack([table(job) for job in distinct.values()])
    return tables, {key: index for index, key in enumerate(distinct)}


def _lane(job: Job, table: int) -> resident.Lane:
    return resident.Lane(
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


def _pick(lane: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda x: np.array(x[lane])


def _row(columns: dict[str, np.ndarray], lane: int) -> dict[str, float]:
    return {name: column[lane].item() for name, column in columns.items()}


def _prefixed(scores: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {f"val_{name}": values for name, values in scores.items()}
