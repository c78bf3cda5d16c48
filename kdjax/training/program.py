"""What the runs of a group have in common, and the numbers in which they differ."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from kdjax.models import Model
from kdjax.models.trained import predict
from kdjax.problem.encoder import Scaling
from kdjax.problem.rows import Rows
from kdjax.teachers.answers import Answers
from kdjax.training import optimizer as optimizers
from kdjax.training.layout import Layout
from kdjax.training.stage import Stage
from kdjax.training.step import Batch, State, init, step


class Lane(NamedTuple):
    """One run's numbers. `table` is its place in `Tables`."""

    stage: Stage
    seed: Any
    stage_index: Any
    learning_rate: Any
    steps: Any
    scaling: Scaling
    table: Any
    num_rows: Any


class Tables(NamedTuple):
    """Each distinct set of targets once, as `[tables, positions, ...]`."""

    rows: Any
    labels: Any
    targets: Any


class Shared(NamedTuple):
    """What all runs read."""

    rows: Rows
    answers: Answers | None
    tables: Tables

    def batch(self, table: Any, positions: Any, mask: Any) -> Batch:
        index, labels, targets = jax.tree.map(lambda x: x[table, positions], self.tables)
        (x, lengths), teachers = jax.tree.map(lambda x: x[index], (self.rows, self.answers))
        return Batch(x, mask, labels, teachers, targets, lengths)


class Program(NamedTuple):
    """All that a compilation depends on, apart from shapes."""

    model: Model
    optimizer: optimizers.Optimizer
    batch_size: int
    chunk: int
    layout: Layout

    def init(self, lane: Lane, unscaled: Batch) -> State:
        return init(
            unscaled._replace(x=lane.scaling(unscaled.x)),
            model=self.model,
            optimizer=self._optimizer(lane),
            key=jax.random.fold_in(jax.random.key(lane.seed), lane.stage_index),
            init_extra=lane.stage.init_extra,
        )

    def advance(
        self, lane: Lane, state: State, unscaled: Callable[[Any], Batch], count: Array, most: Array
    ) -> tuple[State, Array]:
        """Steps on the batches `unscaled(0)` to `unscaled(count - 1)`, and sums the losses.

        No run of the group takes more than `most` steps. Past its own count, it stands still.
        """

        def body(index: Any, carry: tuple[State, Array]) -> tuple[State, Array]:
            batch = self.layout.by_rows(unscaled(index))
            state, loss = step(
                carry[0],
                batch._replace(x=lane.scaling(batch.x), mask=batch.mask & (index < count)),
                model=self.model,
                loss=lane.stage.loss,
                optimizer=self._optimizer(lane),
            )
            return state, carry[1] + loss.astype(np.float32)

        carry = (state, jnp.float32(0))
        if self.layout.loop == "host" or self.chunk == 1:
            return body(0, carry)
        stop = most if self.layout.loop == "counted" else self.chunk
        return jax.lax.fori_loop(0, stop, body, carry)

    def logits(self, variables: Any, scaling: Scaling, rows: Rows) -> Array:
        return predict(self.model, variables, scaling, *self.layout.by_rows(rows)).logits

    def _optimizer(self, lane: Lane) -> optax.GradientTransformation:
        return optimizers.build(self.optimizer, lane.learning_rate, lane.steps)


class Feeder(Protocol):
    """Brings a group of runs their batches. Arrays have a run on their first axis."""

    def start(self) -> State:
        """Each run's first state."""

    def advance(self, states: State, steps: np.ndarray, counts: np.ndarray) -> tuple[State, Array]:
        """Takes each run `counts` steps on, at most a chunk, and sums their losses.

        It consumes `states`, which have taken `steps`. Each call starts where the last one ended.
        """

    def logits(self, variables: Any, index: np.ndarray) -> Array:
        """Each run's logits for its own rows, `index`."""


def shuffle_seed(state: State) -> Array:
    return jax.random.key_data(state.key)[..., 0]
