"""Spends the budget on the user's rows, and what is left of it on invented ones.

Only the first host asks. It notes each choice, count and answer in the checkpoint's ledger, so a
sweep that is resumed pays for nothing twice. Invented rows are not stored: every host, and every
attempt, makes them again from the seed.
"""

import dataclasses
import functools
import hashlib
import json
import math
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from kdjax.budget import choosing, inventing
from kdjax.checkpoint.hosts import Hosts
from kdjax.checkpoint.journal import Journal
from kdjax.errors import InputError, warn
from kdjax.geometry import unasked
from kdjax.geometry.embedding import embed
from kdjax.geometry.simplex import normalised
from kdjax.geometry.structure import Structure
from kdjax.methods import UHC
from kdjax.models.trained import Trained
from kdjax.problem import lazy
from kdjax.problem.dataset import Invented
from kdjax.problem.rows import RawRows, Rows, count_rows, select
from kdjax.problem.splits import Split
from kdjax.progress import Progress
from kdjax.sweeping.plan import Plan, with_runs
from kdjax.teachers.answers import Answers
from kdjax.teachers.queries import ROWS_ASKED_AGAIN
from kdjax.training.engine import Engine
from kdjax.training.runs import Run
from kdjax.training.stage import Problem, Targets

MOST_INVENTED = 10_000_000

_SET_ASIDE = 0.2  # of a small budget for held-out rows, and as much for labelled ones
_QUERIES_A_REPEAT = 50
_CANDIDATES, _CANDIDATES_A_QUERY = 50_000, 20
_PILOT_STEPS = 500
_BLOCK_VALUES, _BLOCK_ROWS = 2**21, 2**14
_LEAST_NEW = 0.02  # of a block. Under this share, the rows near the data are used up.
_MEMORY_BYTES = 2**27


class Shares(NamedTuple):
    """How a budget is divided. Rows count among the data set's `all_rows`.

    Attributes:
        asked: The rows that are asked about in any case.
        pool: Those of which `chosen` more are asked about.
        invented: How many rows to invent.
        repeats: How many rows are asked about twice, as a check.
    """

    asked: np.ndarray
    pool: np.ndarray
    chosen: int
    invented: int
    repeats: int


def divide(plan: Plan) -> Shares:
    """Refuses a budget that is too large, and warns of one that is of no use."""
    assert plan.budget
    dataset, (queries, invent) = plan.dataset, plan.budget
    rng, none = np.random.default_rng(min(plan.seeds)), np.empty(0, int)
    labelled = np.unique(np.concatenate([split.labelled for split in dataset.splits]))
    unlabelled_help = any(setting.method.learns_from_answers_alone for setting in plan.settings)
    pool = dataset.training_rows if unlabelled_help else labelled if plan.asks else none
    held = dataset.held_out_rows if plan.options.metric.asks_teachers else none
    wanted = np.union1d(pool, held)
    checks = ROWS_ASKED_AGAIN * any(one.check_repeatable for one in plan.queries.teachers.values())

    if queries >= len(wanted):
        repeats = min(checks, queries - len(wanted))
        shares = Shares(
            wanted, none, 0, (queries - len(wanted) - repeats) * unlabelled_help, repeats
        )
        if not unlabelled_help:
            warn(
                f"Only {len(wanted):,} of the {queries:,} queries are of use, as no method here "
                "learns from the teachers' answers about rows that have no label."
            )
    else:
        repeats, aside = min(checks, queries // _QUERIES_A_REPEAT), math.ceil(_SET_ASIDE * queries)
        asked = rng.permutation(held)[: max(aside, queries - repeats - len(pool))]
        if len(labelled) < len(pool):  # Labels can judge only the answers about their own rows.
            asked = np.union1d(asked, rng.permutation(labelled)[: int(_SET_ASIDE * queries)])
        pool = np.setdiff1d(pool, asked)
        chosen = min(len(pool), queries - repeats - len(asked))
        pool = rng.permutation(pool)[: max(_CANDIDATES, _CANDIDATES_A_QUERY * chosen)]
        shares = Shares(np.sort(asked), np.sort(pool), chosen, 0, repeats)
    if invent and not shares.invented:
        warn("invent= is not used: no queries are left for new rows.")
    _check_room(plan, shares.invented)
    return shares


def _check_room(plan: Plan, invented: int) -> None:
    values = plan.dataset.rows.values
    if invented > MOST_INVENTED:
        raise InputError(
            f"queries= is spent whole, which would take {invented:,} invented rows. The limit is "
            f"{MOST_INVENTED:,}."
        )
    plan.queries.check_size(len(values) + invented, plan.dataset.classes)
    size, folder = invented * (values.nbytes // len(values)), tempfile.gettempdir()
    if size > shutil.disk_usage(folder).free:
        raise InputError(
            f"{invented:,} invented rows take {size / 1e9:,.1f} GB, more than is free in {folder}. "
            "Lower queries=, or set TMPDIR to a larger disk."
        )


def spend(plan: Plan, shares: Shares, journal: Journal) -> Plan:
    """The plan with the teachers' answers, and with any invented rows in its data set."""
    queries = plan.queries
    queries.cap, queries.repeats = plan.budget and plan.budget.queries, shares.repeats
    with queries.recording(journal.ledger):
        spender = _Spender(plan._replace(dataset=plan.exact_dataset), journal)
        spender.begin(shares)
        spender.ask(shares.asked, "given")
        if shares.chosen:
            spender.choose(shares.pool, shares.chosen)
        if shares.invented:
            spender.invent(shares.invented)
        return spender.shared()


class _Pilot(UHC):
    """Follows the answers so far, to show where a student is still unsure."""

    def prepare(self, problem: Problem, earlier: Sequence[Trained]) -> Targets:
        return Targets(where=problem.teachers.answered.any(1))


class _Spender:
    def __init__(self, plan: Plan, journal: Journal):
        self._plan, self._journal, self._seed = plan, journal, min(plan.seeds)
        self._found: list[tuple[np.ndarray, Answers]] = []
        self._checksum = 0

    def begin(self, shares: Shares) -> None:
        """Checks the user's generator and the ledger, before anything is paid for."""
        dataset, budget = self._plan.dataset, self._plan.budget
        if shares.invented and budget and budget.invent:
            some = select(dataset.x, dataset.source_rows[dataset.training_rows[:8]])
            self._read(budget.invent(some, np.random.default_rng(self._seed)))
        sources = sorted({split.train.tobytes() for split in dataset.splits})
        question = [self._seed, *shares, *(sources if shares.invented else ())]
        self._confirm(
            "shares",
            zlib.crc32(b"".join(np.asarray(part).tobytes() for part in question)),
            "they were spent on other rows. With queries=, a folder takes more runs only if they "
            "train on the same rows, and if the lowest seed stays",
        )
        if any(self._plan.queries.sent.values()):
            warn(
                "The teachers' earlier answers are reused unchecked, since a check would cost "
                "queries. If a teacher has changed, choose another folder."
            )

    def ask(self, index: np.ndarray, part: str) -> None:
        """About some of the user's rows."""
        for number, (x, places, rows) in enumerate(self._plan.dataset.sources(index)):
            self._ask(x, rows, places, f"{part} {number}")

    def _ask(self, x: RawRows, rows: np.ndarray, places: np.ndarray, part: str) -> None:
        if self._journal.hosts.leads:
            self._keep(places, self._plan.queries.ask(x, rows, self._plan.dataset.classes, part))

    def _keep(self, places: np.ndarray, own: Sequence[np.ndarray]) -> None:
        self._plan = plan = self._plan.with_classes(own[0].shape[1])
        self._found.append((places, plan.queries.align(own, plan.dataset.classes)))

    def _answers(self) -> Answers:
        places, blocks = zip(*self._found, strict=True)
        joined = blocks[0].replace(probs=np.concatenate([block.probs for block in blocks]))
        return joined.placed(np.concatenate(places), len(self._plan.dataset.all_rows.values))

    def choose(self, pool: np.ndarray, count: int) -> None:
        """Asks about `count` rows of `pool` in rounds, and notes which rows are left."""
        hosts, dataset = self._journal.hosts, self._plan.dataset
        message = {"unasked": self._ask_in_rounds(pool, count)} if hosts.leads else None
        dataset = dataclasses.replace(dataset, unasked=hosts.broadcast(message)["unasked"])
        self._plan = self._plan._replace(dataset=dataset)

    def _ask_in_rounds(self, pool: np.ndarray, count: int) -> np.ndarray:
        """Which of all rows were not asked about. The caches may still have answers for them."""
        dataset, queries, left = self._plan.dataset, self._plan.queries, np.arange(len(pool))
        problem = self._pilot(pool).runs[0].problem
        structure = Structure(embed(problem), np.zeros(len(pool), bool), problem.sequential)

        def pick(number: int, size: int) -> np.ndarray:
            rng, points = np.random.default_rng([self._seed, number]), structure.points[left]
            if not number or not (said := self._answers().take(pool).dense().sum(1)).any():
                return choosing.typical(points, size, rng)
            # Two learners, so that a row on which they differ is in doubt too.
            around = unasked.spread(structure, normalised(said))[left]
            return choosing.doubtful(
                (self._pilot_probs(pool[left]) + around) / 2, points, size, rng
            )

        for number, size in enumerate(choosing.round_sizes(count)):
            part = f"round {number}"
            picked = np.sort(self._noted(part, functools.partial(pick, number, size)))
            self.ask(pool[left[picked]], part)
            left = np.delete(left, picked)
        mask = np.ones(len(dataset.all_rows.values), bool)
        mask[np.concatenate([places for places, _ in self._found])] = False
        rest = dataset.training_rows[mask[dataset.training_rows]]
        if len(rest) and any(teacher.cache for teacher in queries.teachers.values()):
            self._keep(rest, queries.recall(dataset.x, dataset.source_rows[rest], dataset.classes))
        return mask

    def _pilot(self, train: np.ndarray, answers: Answers | None = None) -> Plan:
        """A plan of one short run of the sweep's first student, on the rows `train`."""
        plan = self._plan
        setting = next((s for s in plan.settings if s.method.asks_teachers), plan.settings[0])
        steps = min(setting.training.steps or _PILOT_STEPS, _PILOT_STEPS)
        training = setting.training._replace(steps=steps, epochs=None)
        dataset = dataclasses.replace(
            plan.dataset,
            splits=[Split(train, train[:0], train[:0])],
            split_numbers={(None, self._seed): 0},
            validation=None,
            invented=None,
        )
        options = plan.options._replace(
            devices=plan.options.devices[:1], data_parallel=False, prune=None, patience=None
        )
        settings = [setting._replace(method=_Pilot(), training=training)]
        return with_runs(
            plan._replace(dataset=dataset, settings=settings, options=options, answers=answers)
        )

    def _pilot_probs(self, index: np.ndarray) -> np.ndarray:
        dataset, train = self._plan.dataset, self._plan.dataset.training_rows
        answers = self._answers().take(slice(len(dataset.labels)))
        # Repeats give every round as many examples, and so one compilation.
        answered, most = train[answers.probs[train].any(1)], self._plan.queries.cap or 0
        train = np.r_[train, np.resize(answered, min(most, len(train)) - len(answered))]
        pilot, (values, lengths) = self._pilot(train, answers), dataset.rows
        run: Run = pilot.runs[0]
        with Progress(False) as bar:
            alone = Journal(Hosts(0, 1, ""), saves=False)
            engine = Engine(dataset.rows, answers, pilot.options, alone, bar)
            engine.advance([run])
        rows = lazy.subset(values, index, values.dtype), None if lengths is None else lengths[index]
        return softmax(np.nan_to_num(engine.outcome(run).trained.logits(*rows)), axis=1)

    def invent(self, count: int) -> None:
        """Splits with the same training rows share their new rows, and no others do."""
        dataset = self._plan.dataset
        trains = {split.train.tobytes(): split.train for split in dataset.splits}
        first = end = len(dataset.all_rows.values)
        spans, lengths, dtype = {}, [], dataset.rows.values.dtype
        with tempfile.TemporaryFile(prefix="kdjax-") as file:
            for number, key in enumerate(sorted(trains)):
                start, share = end, len(range(number, count, len(trains)))
                for x, rows in self._blocks(trains[key], share, number):
                    block, part = np.ascontiguousarray(rows.values, dtype), f"invented {end}"
                    self._checksum = zlib.crc32(block.data, self._checksum)
                    self._confirm(part, self._checksum, f"they were spent on other rows. {_SEEDED}")
                    self._ask(x, np.arange(len(block)), end + np.arange(len(block)), part)
                    file.write(block.data)
                    lengths.append(rows.filled_lengths())
                    end += len(block)
                spans[key] = np.arange(start, end)
            if end - first < count:
                warn(
                    f"Only {end - first:,} new rows could be invented, of {count:,}. The other "
                    "queries are not spent."
                )
            if end == first:
                return
            file.flush()
            values = np.memmap(file, dtype, "r", shape=(end - first, *block.shape[1:]))
        rows = Rows(
            values if values.nbytes > _MEMORY_BYTES else np.array(values),
            np.concatenate(lengths) if dataset.encoder.ragged else None,
        )
        invented = Invented(rows, [spans[split.train.tobytes()] for split in dataset.splits])
        self._plan = self._plan._replace(dataset=dataclasses.replace(dataset, invented=invented))

    def _blocks(self, train: np.ndarray, count: int, number: int) -> Iterator[tuple[RawRows, Rows]]:
        """Up to `count` rows that differ from `train` and from each other, raw and read."""
        dataset, generate = self._plan.dataset, self._generator(train, number)
        weights = None if dataset.weights is None else dataset.weights[train]
        chances = None if weights is None else weights / weights.sum()
        width, rng = dataset.rows.values.shape[1:], np.random.default_rng([self._seed, number])
        size = int(np.clip(_BLOCK_VALUES // math.prod(width), 1, _BLOCK_ROWS))
        seen = {key for b in lazy.blocks(train, dataset.rows.values) for key in self._keys(b)}
        while count:
            own = rng.choice(len(train), min(size, max(count, 256)), p=chances)
            rows = self._read(x := generate(own, rng))
            places = {key: at for at, key in enumerate(self._keys(rows)) if key not in seen}
            seen.update(places)
            new = np.sort(np.fromiter(places.values(), int))
            if len(kept := new[:count]):
                yield select(x, kept), rows.take(kept)
            count = count - len(kept) if len(new) > _LEAST_NEW * len(own) else 0

    def _keys(self, rows: Rows | np.ndarray) -> list[bytes]:
        values = rows.values if isinstance(rows, Rows) else self._plan.dataset.rows.values[rows]
        return [hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in values]

    def _generator(
        self, train: np.ndarray, number: int
    ) -> Callable[[np.ndarray, np.random.Generator], RawRows]:
        """A function from some places in `train` to new rows."""
        plan, dataset = self._plan, self._plan.dataset
        sources = dataset.source_rows[train]
        if plan.budget and (invent := plan.budget.invent):
            return lambda own, rng: invent(select(dataset.x, sources[own]), rng)

        problem = self._pilot(train).runs[0].problem
        recombine = inventing.recombiner(dataset, train, sequential=problem.sequential)
        # Rounding differs between machines, so these are found once.
        near = self._journal.hosts.broadcast(
            {"near": self._noted(f"near {number}", lambda: inventing.neighbours(embed(problem)))}
            if self._journal.hosts.leads
            else None
        )["near"].reshape(len(train), -1)

        def generate(own: np.ndarray, rng: np.random.Generator) -> RawRows:
            pairs = np.r_[own, inventing.partners(own, near, rng)]
            return recombine(select(dataset.x, sources[pairs]), rng)

        return generate

    def _read(self, x: RawRows) -> Rows:
        """Invented rows as numbers, padded as the user's are."""
        dataset, name = self._plan.dataset, "What invent= returned"
        if not count_rows(x, name):
            raise InputError(f"{name} has no rows.")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", f"{name} has missing")
            rows = dataset.encoder.read(x, name)
        own, found = dataset.rows.values, np.asarray(rows.values)
        short = own.shape[1] - found.shape[1] if dataset.encoder.ragged else 0
        if short < 0 or (found.shape[1] + short, *found.shape[2:]) != own.shape[1:]:
            raise InputError(f"{name} has rows of shape {found.shape[1:]}, not {own.shape[1:]}.")
        if not np.can_cast(found.dtype, own.dtype):
            raise InputError(f"{name} holds {found.dtype}, but x holds {own.dtype}.")
        padding = [(0, 0), (0, short), *[(0, 0)] * (found.ndim - 2)]
        return Rows(np.pad(found.astype(own.dtype), padding), rows.filled_lengths())

    def _noted(self, name: str, decide: Callable[[], np.ndarray]) -> np.ndarray:
        ledger = self._journal.ledger
        return ledger.note(name, decide) if ledger else decide()

    def _confirm(self, name: str, checksum: int, otherwise: str) -> None:
        if self._noted(name, lambda: np.array([checksum]))[0] != checksum:
            raise self._journal.refusal(f"it has counted the teachers' queries, and {otherwise}")

    def shared(self) -> Plan:
        """The plan with the first host's answers and counts."""
        queries, message = self._plan.queries, None
        if self._journal.hosts.leads:
            answers = self._answers()
            facts = answers.columns, answers.num_classes, queries.sent, self._checksum
            message = {"probs": answers.probs, "facts": json.dumps(facts)}
        message = self._journal.hosts.broadcast(message)
        columns, classes, queries.sent, checksum = json.loads(message["facts"])
        if checksum != self._checksum:
            raise InputError(f"Host 0 has invented other rows than this one. {_SEEDED}.")
        if missed := {name: rows for name, rows in queries.unasked.items() if rows}:
            warn(
                "Calls that failed or were interrupted count as queries too, so these teachers "
                f"were not asked about some rows: {missed}."
            )
        answers = Answers(message["probs"], tuple(map(tuple, columns)), classes)
        return self._plan.with_classes(classes)._replace(answers=answers)


_SEEDED = "invent= must take its randomness from the generator that it is given"
