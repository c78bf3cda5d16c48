"""`augment=`, as the engine takes it."""

import numpy as np

from kdjax.errors import InputError
from kdjax.problem.rows import select
from kdjax.sweeping.plan import Plan
from kdjax.training.feeders import Transform
from kdjax.training.stage import Stage
from kdjax.training.step import Batch


def augmenting(plan: Plan) -> Transform | None:
    """A transform that augments a batch, and asks the teachers about what comes out."""
    dataset, augment = plan.dataset, plan.augment
    if augment is None:
        return None

    def transform(stage: Stage, batch: Batch, index: np.ndarray, rng: np.random.Generator) -> Batch:
        rows = dataset.source_rows[index]
        x = augment(select(dataset.x, rows), rng)
        values = np.asarray(dataset.encoder.read(x, "An augmented batch").values)
        if values.shape != batch.x.shape:
            raise InputError(f"augment turned the shape {batch.x.shape} into {values.shape}.")
        if not plan.asks or not stage.asks_teachers:
            return batch._replace(x=values)
        return batch._replace(x=values, teachers=plan.queries.ask_changed(x, rows, dataset.classes))

    return transform
