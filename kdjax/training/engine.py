"""Takes runs through their stages: sorts them by compilation, and trains them in groups."""

import functools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

import chex
import jax
import numpy as np

from kdjax.checkpoint.journal import Journal
from kdjax.checkpoint.snapshots import Key, Snapshot, restore
from kdjax.errors import InputError
from kdjax.models.trained import Trained, rows_a_call
from kdjax.problem.rows import Rows
from kdjax.progress import Progress
from kdjax.teachers.answers import Answers
from kdjax.training import layout as layouts
from kdjax.training.feeders import Feeder, Resident, Stream, Tables, Transform, first_states, stack
from kdjax.training.group import Group, Weights
from kdjax.training.options import Options
from kdjax.training.program import Hyperparameters, Program
from kdjax.training.runs import Examples, Outcome, Run, RunStage
from kdjax.training.step import Batch, State

_CHUNK = 50
_STREAMED_BYTES = 2**25
_NARROWING = 3  # Runs get a new, narrower compilation once it would be this much narrower.
_STOPPED_SHARE = 0.25  # A group is repacked once this share of it has stopped.


class Cohort(NamedTuple):
    """What the stages of one kind share, whichever of them are left to train.

    Attributes:
        examples: Each of theirs, once.
        streams: Whether their batches are made on the host.
    """

    program: Program
    examples: Sequence[Examples]
    streams: bool


class Engine:
    """Trains runs on the sweep's `rows`, from wherever the `journal` has them.

    With a `transform`, batches are made on the host and go through it. `on_check` gets a run and
    the columns of its history, at each check of its last stage.
    """

    def __init__(
        self,
        rows: Rows,
        answers: Answers | None,
        options: Options,
        journal: Journal,
        bar: Progress,
        transform: Transform | None = None,
        on_check: Callable[[Run, dict[str, float]], object] | None = None,
    ):
        self._data, self._options, self._transform = (rows, answers), options, transform
        self._journal, self._bar, self._on_check = journal, bar, on_check
        self._columns = ["step", "train_loss", *(one.column for one in options.metric.reported)]
        self._stages: dict[Key, RunStage] = {}
        self._examples: dict[Hashable, Examples] = {}
        self._cohorts: dict[Key, Cohort] = {}
        self._on_devices: dict[Hashable, tuple[Rows, Answers | None]] = {}

    def advance(self, runs: Sequence[Run], until: float = 1.0, *, lasting: float = 1.0) -> None:
        """Takes `runs` through their earlier stages, and the share `until` of their last one.

        A run that does not finish stops at its first check from there on. Each host trains its
        part of the runs, and every host learns what became of them all. `lasting` is the share of
        them that is expected to go on to the end.
        """
        journal = self._journal
        for index in range(max(len(run.stages) for run in runs)):
            kinds = self._by_kind(self._stage(run, index) for run in runs if self._has(run, index))
            members = [member for alike in kinds for member in alike]
            goals = {member.key: member.goal(until) for member in members}
            share = members[journal.hosts.index :: journal.hosts.count]
            left = {m.key for m in share if not journal.reached(m.key, goals[m.key])}
            total = sum(int(min(m.steps, goals[m.key])) for m in share)
            if left:
                self._bar.start(index, total, min(total, self._steps_taken(share)))
            for alike in kinds:
                cohort = self._cohort(alike, lasting if alike[0].is_last else 1.0)
                if own := [member for member in alike if member.key in left]:
                    self._train(own, cohort, goals)
            journal.gather(goals)

    def outcome(self, run: Run) -> Outcome:
        """What has become of a run that has been advanced."""
        keys = [(index, run.number) for index in range(len(run.stages))]
        member = next(self._stages[key] for key in reversed(keys) if key in self._stages)
        snapshot = self._snapshot(member)
        assert snapshot is not None
        columns = snapshot.log.history[: snapshot.log.checks].T
        history = dict(zip(self._columns, columns, strict=True))
        history["step"] = history["step"].astype(int)
        return Outcome(
            trained=self._trained(member),
            history=history,
            best_check=int(snapshot.log.best_check),
            diverged=snapshot.diverged,
            report=member.examples.report,
            planned_steps=member.steps,
            pruned=not snapshot.finished,
        )

    def _has(self, run: Run, index: int) -> bool:
        """Whether `run` gets to the stage `index`."""
        if index == 0 or index >= len(run.stages):
            return index == 0
        before = self._journal.snapshots.get((index - 1, run.number))
        return before is not None and not before.diverged

    def _stage(self, run: Run, index: int) -> RunStage:
        """Prepares a stage, once. A first stage depends on no seed, so seeds share its examples."""
        if (key := (index, run.number)) not in self._stages:
            stage = run.stages[index]
            leaves, structure = jax.tree.flatten(stage)
            settings = tuple(np.asarray(leaf).tobytes() for leaf in leaves)
            source = key if index else (run.problem, structure, settings)
            if source not in self._examples:
                earlier = tuple(self._trained(self._stages[i, run.number]) for i in range(index))
                spill = self._journal.spill
                self._examples[source] = Examples.prepare(stage, run.problem, earlier, spill)
            self._stages[key] = RunStage(run, index, self._examples[source])
        return self._stages[key]

    @staticmethod
    def _by_kind(members: Iterable[RunStage]) -> list[list[RunStage]]:
        kinds = defaultdict(list)
        for member in members:
            kinds[member.kind].append(member)
        # A group lasts as long as its longest run, so those of like length go together.
        return [sorted(alike, key=lambda member: -member.steps) for alike in kinds.values()]

    def _cohort(self, alike: Sequence[RunStage], lasting: float) -> Cohort:
        """The one that `alike` had before some were pruned, unless that is now far too wide."""
        cohort, layout = self._cohorts.get(alike[0].key), self._layout(alike, lasting)
        if cohort is None or _NARROWING * layout.width <= cohort.program.layout.width:
            examples = [*dict.fromkeys(member.examples for member in alike)]
            streams = self._streams(examples, layout)
            cohort = Cohort(self._program(alike, layout, streams), examples, streams)
            self._cohorts.update(dict.fromkeys((member.key for member in alike), cohort))
        return cohort

    def _layout(self, alike: Sequence[RunStage], lasting: float) -> layouts.Layout:
        first, options, (rows, _) = alike[0], self._options, self._data
        runs = math.ceil(len(alike) / self._journal.hosts.count)
        if options.devices[0].platform == "cpu":
            # A CPU pays for every idle place, and gains little from a wide group.
            lasting = min(lasting, _STOPPED_SHARE if options.patience else 1)
            runs = max(round(lasting * runs), min(runs, len(options.devices)))
        encoder = first.run.problem.encoder
        return layouts.plan(
            first.run.model.sized(first.examples.outputs),
            (_batch_size(alike), *encoder.model_shape(steps=rows.values.shape[1])),
            runs,
            options.devices,
            dtype=encoder.dtype,
            data_parallel=options.data_parallel,
        )

    def _program(self, alike: Sequence[RunStage], layout: layouts.Layout, streams: bool) -> Program:
        first, options, (rows, _) = alike[0], self._options, self._data
        model, batch_size = first.run.model.sized(first.examples.outputs), _batch_size(alike)
        chunk = 1 if self._transform else _chunk(alike, layout.loop)
        if streams:
            row_bytes = layouts.nbytes(self._data) // len(rows.values)
            room = _STREAMED_BYTES // (layout.group_size * batch_size * row_bytes)
            chunk = max(1, min(chunk, room))
        held = max((len(m.validation.rows) for m in alike if m.validation), default=1)
        scored = min(rows_a_call((held, *rows.values.shape[1:])), layout.scored_rows)
        scored = min(scored, layouts.rounded_up(math.ceil(held / math.ceil(held / scored))))
        model = model.portable() if layout.data_parallel else model
        return Program(
            model, options.optimizer, options.precision, batch_size, chunk, scored, layout
        )

    def _streams(self, distinct: Sequence[Examples], layout: layouts.Layout) -> bool:
        table = max(layouts.nbytes((one.rows, one.labels, one.targets)) for one in distinct)
        size = layouts.nbytes(self._data) + table * min(len(distinct), layout.group_size)
        return self._transform is not None or not layout.has_room_for(size)

    def _train(self, own: Sequence[RunStage], cohort: Cohort, goals: dict[Key, float]) -> None:
        journal, (program, distinct, streams) = self._journal, cohort
        layout, waiting = program.layout, deque(own)
        positions = layouts.padded_rows(max(len(one.rows) for one in distinct))

        @functools.lru_cache(maxsize=1)
        def tables(*examples: Examples) -> Tables:
            made = Tables.of(*self._data, examples, positions)
            return made if streams else Tables(*self._resident(layout), *layout.shared(made[2:]))

        def feeder(members: Sequence[RunStage], thread: Executor) -> Feeder:
            # If there are few tables, all groups share them. Otherwise each run brings its own.
            listed = distinct if len(distinct) <= len(members) else [m.examples for m in members]
            numbers = {one: table for table, one in enumerate(listed)}
            runs = stack([Hyperparameters.of(m, numbers[m.examples]) for m in members])
            if not streams:
                return Resident(program, runs, tables(*listed))
            return Stream(program, runs, tables(*listed), self._transform, thread)

        with ThreadPoolExecutor(1) as thread:
            while waiting:
                members = [waiting.popleft() for _ in range(min(len(waiting), layout.group_size))]
                padded = members + members[-1:] * (layout.group_size - len(members))
                group = Group(
                    members,
                    program,
                    feeder(padded, thread),
                    self._first_states(padded, program),
                    [self._snapshot(member) for member in members],
                    self._options,
                    self._checked,
                )
                with journal.uninterrupted():
                    for steps in group.advance([goals[member.key] for member in members]):
                        self._bar.advance(steps)
                        journal.pause(group.snapshots)
                        if waiting and group.stopped.mean() >= _STOPPED_SHARE:
                            break
                    journal.record(group.snapshots())
                unfinished = [m for m in members if not journal.reached(m.key, goals[m.key])]
                waiting.extendleft(reversed(unfinished))
                del group  # before the next one takes its memory

    def _checked(self, member: RunStage, row: np.ndarray) -> None:
        if self._on_check is not None and member.is_last:
            scores = dict(zip(self._columns, row.tolist(), strict=True))
            self._on_check(member.run, scores | {"step": int(row[0])})

    def _resident(self, layout: layouts.Layout) -> tuple[Rows, Answers | None]:
        if layout.mesh not in self._on_devices:
            self._on_devices.clear()
            self._on_devices[layout.mesh] = layout.shared(layouts.pad_rows(self._data))
        return self._on_devices[layout.mesh]

    def _first_examples(self, members: Sequence[RunStage]) -> Batch:
        tables = Tables.of(*self._data, [member.examples for member in members], positions=1)
        return tables.batch(np.arange(len(members)), 0, np.ones(len(members), bool))

    def _first_states(self, members: Sequence[RunStage], program: Program) -> State:
        runs = stack([Hyperparameters.of(member) for member in members])
        states = first_states(
            program, *program.layout.per_run((runs, self._first_examples(members)))
        )
        if members[0].stage.warm_start:
            before = (self._stages[m.index - 1, m.run.number] for m in members)
            variables = stack([self._trained(member).variables for member in before])
        elif self._options.initial_variables is not None:
            variables = _fitting(self._options.initial_variables, states.variables)
        else:
            return states
        return states._replace(variables=program.layout.per_run(variables))

    def _snapshot(self, member: RunStage) -> Snapshot | None:
        """Its latest snapshot, in which what was stored or sent is a tree again."""
        snapshot = self._journal.snapshots.get(member.key)
        if snapshot is None or not isinstance(snapshot.state or snapshot.best, dict):
            return snapshot
        example = jax.tree.map(lambda x: x[0], self._first_examples([member]))
        like = _state_shapes.eval_shape(
            self._cohorts[member.key].program, Hyperparameters.of(member), example
        )
        return snapshot._replace(
            best=snapshot.best and restore(Weights(like.variables, like.extra), snapshot.best),
            state=snapshot.state and restore(like, snapshot.state),
        )

    def _trained(self, member: RunStage) -> Trained:
        snapshot, run = self._snapshot(member), member.run
        weights = snapshot and (snapshot.best or snapshot.state)
        assert weights
        model = run.model.sized(member.examples.outputs)
        return Trained(model, weights.variables, run.problem.scaling, weights.extra)

    def _steps_taken(self, members: Iterable[RunStage]) -> int:
        known = self._journal.snapshots
        return sum(int(known[m.key].log.step) for m in members if m.key in known)


_state_shapes = jax.jit(Program.init, static_argnums=0)  # only ever traced


def _batch_size(alike: Sequence[RunStage]) -> int:
    return min(alike[0].run.batch_size, max(len(member.examples.rows) for member in alike))


def _chunk(alike: Sequence[RunStage], loop: str) -> int:
    if loop == "host":
        return 1
    if loop == "counted":
        return _CHUNK
    # A fixed loop pays for the steps that it masks, so it divides the way to a check evenly.
    interval = max(min(member.check_interval, member.steps) for member in alike)
    return math.ceil(interval / math.ceil(interval / (2 * _CHUNK)))


def _fitting(given: chex.ArrayTree, fresh: chex.ArrayTree) -> chex.ArrayTree:
    """The group's `fresh` variables, with `given` ones wherever the name and shape are the same."""
    by_path = dict(jax.tree.leaves_with_path(given))
    fitting = {
        path: np.broadcast_to(np.asarray(by_path[path], leaf.dtype), leaf.shape)
        for path, leaf in jax.tree.leaves_with_path(fresh)
        if path in by_path and np.shape(by_path[path]) == leaf.shape[1:]
    }
    if not fitting:
        raise InputError("initial_variables has no array with a name and shape of the model's.")
    return jax.tree.map_with_path(fitting.get, fresh)
