"""`augment=`, as the engine takes it."""

import numpy as np

from kdjax.errors import InputError
from kdjax.problem.rows import RawRows, select
from kdjax.sweeping.plan import Plan
from kdjax.teachers.answers import Answers
from kdjax.training.augmenter import Transform


def augmenting(plan: Plan) -> Transform | None:
    """A transform that augments a batch, and asks the teachers about what comes out."""
    dataset, augment = plan.dataset, plan.augment
    if augment is None:
        return None

    def change(index: np.ndarray, rng: np.random.Generator) -> tuple[RawRows, np.ndarray]:
        x = augment(select(dataset.x, dataset.source_rows[index]), rng)
        values = np.asarray(dataset.encoder.read(x, "An augmented batch").values)
        if values.shape != (shape := (len(index), *dataset.rows.values.shape[1:])):
            raise InputError(f"augment turned the shape {shape} into {values.shape}.")
        return x, values

    def ask(index: np.ndarray, x: RawRows) -> Answers:
        return plan.queries.ask_changed(x, dataset.source_rows[index], dataset.classes)

    return Transform(change, ask if plan.asks else None)
