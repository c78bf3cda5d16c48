"""How many rows a sweep would send. Its own code puts the questions, to a `Tally`."""

import math
import os
from collections import Counter

import jax

from kdjax.budget.spending import put_questions
from kdjax.checkpoint.preview import Preview
from kdjax.sweeping import identity
from kdjax.sweeping.plan import Plan
from kdjax.sweeping.testing import TestRows
from kdjax.teachers.tally import QueryCount, Tally
from kdjax.training.optimizer import default_batch_size


def count(
    plan: Plan, test: TestRows | None, checkpoint_dir: str | os.PathLike[str] | None
) -> dict[str, QueryCount]:
    tally, journal = plan.queries, Preview(checkpoint_dir, identity.Sweep(plan))
    assert isinstance(tally, Tally)
    if len(plan.wanted_rows):
        put_questions(plan.in_version(journal.version), journal)
    if test is not None:
        test.asked(plan, journal)
    if plan.asks and plan.asks_again:
        tally.ask_at_most(_most_augmented(plan))
    return tally.counts


def _most_augmented(plan: Plan) -> int:
    """The rows of every batch, if no run has begun, ends early or leaves a row out."""
    dataset, most = plan.dataset, Counter[object]()
    # Each host asks for itself, and on the device each group of runs does.
    alone = jax.process_count() > 1 or any(one.traced for one in plan.queries.teachers.values())
    for place, setting in enumerate(plan.settings):
        method, training = setting.method, setting.training
        sizes = [len(one.labelled if method.labelled_only else one.train) for one in dataset.splits]
        for (_, seed), split in dataset.split_numbers.items():
            size = training.batch_size or default_batch_size(len(dataset.splits[split].train))
            epoch = math.ceil(sizes[split] / size)
            for index, stage in enumerate(method.stages()):
                # Our stages choose their rows whatever their settings, so those share batches.
                is_shared = type(stage).__module__.startswith("kdjax.") and not alone
                kind = (type(stage), type(setting.model)) if is_shared else place
                batches = (kind, index, seed, split, size, repr(setting.pipeline))
                steps = int(stage.steps(training.budget(epoch), epoch)) * stage.asks_teachers
                most[batches] = max(most[batches], steps * min(size, max(sizes)))
    return most.total()
