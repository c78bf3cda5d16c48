"""Plans how the stages of one kind train: their layout, their chunk, and where their data stays."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from kdjax.problem.rows import Rows
from kdjax.teachers.answers import Answers
from kdjax.training import layout as layouts
from kdjax.training.layout import Layout
from kdjax.training.options import Options
from kdjax.training.program import Program
from kdjax.training.runs import RunStage

STOPPED_SHARE = 0.25  # A group is repacked once this share of it has stopped.

_MOST_STEPS = {"host": 1, "counted": 50, "fixed": 100}
_AUGMENTED_STEPS = 8  # Teachers are asked a chunk ahead, in vain if the runs then stop.
_STREAMED_BYTES = 2**25
_SHARED_BYTES = 2**18  # Smaller batches cost no more to gather for each run than to hand round.


class Cohort(NamedTuple):
    """What the stages of one kind share, whichever of them are left to train.

    Attributes:
        alike: The stages for which it was planned.
        streams: Whether their batches are made on the host.
        slots: How many distinct batches a device has room for at each step.
    """

    program: Program
    alike: Sequence[RunStage]
    streams: bool
    slots: int


class Planner(NamedTuple):
    """What a sweep's cohorts have in common."""

    rows: Rows
    answers: Answers | None
    options: Options
    hosts: int
    augments: bool

    def layout(self, alike: Sequence[RunStage], lasting: float) -> Layout:
        """`lasting` is the share of the runs that is expected to go on to the end."""
        first, options = alike[0], self.options
        runs = math.ceil(len(alike) / self.hosts)
        if options.devices[0].platform == "cpu":
            # A CPU pays for every idle place, and gains little from a wide group.
            lasting = min(lasting, STOPPED_SHARE if options.patience else 1)
            runs = max(round(lasting * runs), min(runs, len(options.devices)))
        encoder = first.run.problem.encoder
        return layouts.plan(
            first.model,
            (_batch_size(alike), *encoder.model_shape(steps=self.rows.values.shape[1])),
            runs,
            options.devices,
            dtype=encoder.dtype,
            data_parallel=options.data_parallel,
        )

    def cohort(self, alike: Sequence[RunStage], layout: Layout) -> Cohort:
        streams = self.augments or not layout.has_room_for(self._resident_bytes(alike, layout))
        if streams:
            sharing = max(Counter(member.source for member in alike).values())
            layout = layout.widened(math.ceil(sharing / self.hosts))
        return self._laid_out(alike, layout, streams)

    def halved(self, cohort: Cohort) -> Cohort:
        return self._laid_out(cohort.alike, cohort.program.layout.halved(), cohort.streams)

    def _resident_bytes(self, alike: Sequence[RunStage], layout: Layout) -> int:
        distinct = {member.examples for member in alike}
        table = max(layouts.nbytes((one.rows, one.labels, one.targets)) for one in distinct)
        tables = min(len(distinct), layout.group_size)
        return layouts.nbytes((self.rows, self.answers)) + tables * table

    def _laid_out(self, alike: Sequence[RunStage], layout: Layout, streams: bool) -> Cohort:
        first, batch_size, width = alike[0], _batch_size(alike), layout.width
        by_device = (alike[start : start + width] for start in range(0, len(alike), width))
        slots = max(len({member.source for member in members}) for members in by_device)
        common = batch_size * layouts.nbytes((self.rows, self.answers)) / len(self.rows.values)
        if not streams and width * common < _SHARED_BYTES:
            slots = width

        most = _MOST_STEPS[layout.loop]
        if streams:
            own = batch_size * layouts.nbytes(first.examples.targets) / len(first.examples.rows)
            step_bytes = layout.group_size * (common * slots / width + own)
            most = min(most, max(1, int(_STREAMED_BYTES / step_bytes)))
        if self.augments:
            most = min(most, _AUGMENTED_STEPS)
        program = Program(
            model=layout.suited(first.model),
            optimizer=self.options.optimizer,
            precision=self.options.precision,
            batch_size=batch_size,
            chunk=_chunk(alike, layout.loop, most),
            layout=layout,
        )
        return Cohort(program, alike, streams, slots)


def _batch_size(alike: Sequence[RunStage]) -> int:
    return min(alike[0].run.batch_size, max(len(member.examples.rows) for member in alike))


def _chunk(alike: Sequence[RunStage], loop: Literal["fixed", "counted", "host"], most: int) -> int:
    if loop != "fixed":
        return most
    # A fixed loop pays for the steps that it masks, so it divides the way to a check evenly.
    interval = max(min(member.check_interval, member.steps) for member in alike)
    return layouts.even_part(interval, most)
