"""From the last snapshot of a stage, wherever it was trained, to the run's outcome."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from kdjax.checkpoint import snapshots
from kdjax.models import Model
from kdjax.models.trained import Trained
from kdjax.training import lanes
from kdjax.training.layout import without_kernel
from kdjax.training.program import Shared
from kdjax.training.runs import Job
from kdjax.training.stage import Stage
from kdjax.training.step import Batch, init
from kdjax.training.validation import metric_names


def settle(
    jobs: Sequence[Job], finished: Mapping[snapshots.Key, snapshots.Snapshot], metric: str
) -> None:
    """Fills in the outcomes of jobs that share a compilation."""
    model, data = jobs[0].model, jobs[0].run.problem._data
    first = np.zeros(1, np.int32)
    batch = Shared(data.rows, data.answers, lanes.tables(jobs[:1], 1)).batch(0, first, first == 0)
    like = _weights.eval_shape(without_kernel(model), lanes.lane(jobs[0], 0).stage, batch)
    columns = ["step", "train_loss", *(f"val_{name}" for name in metric_names(metric))]
    for job in jobs:
        snapshot, outcome = finished[job.key], job.outcome
        weights = snapshots.unflatten({"best": like}, snapshot)["best"]
        scaling = job.run.problem.scaling
        outcome.stages.append(Trained(model, weights["variables"], scaling, weights["extra"]))
        history = snapshot["log/history"][: snapshot["log/checks"]]
        outcome.history = dict(zip(columns, history.T, strict=True))
        outcome.history["step"] = outcome.history["step"].astype(int)
        outcome.best_check = int(snapshot["log/best_check"])
        outcome.report = job.targets.report
        outcome.diverged = bool(snapshot["diverged"])


@functools.partial(jax.jit, static_argnums=0)
def _weights(model: Model, stage: Stage, batch: Batch) -> dict[str, Any]:
    """Only ever traced, for the form that a snapshot's arrays go back into."""
    state = init(
        batch._replace(x=batch.x.astype(np.float32)),
        model=model,
        optimizer=optax.identity(),
        key=jax.random.key(0),
        init_extra=stage.init_extra,
    )
    return {"variables": state.variables, "extra": state.extra}
