"""What the runs of a group have in common, and the numbers in which they differ."""

from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import optax
from jax import Array

from kdjax.models import Model
from kdjax.rows import Scaling
from kdjax.training import optimizer as optimizers
from kdjax.training.layout import Layout
from kdjax.training.stage import Stage
from kdjax.training.update import Batch, State, init, step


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

    def step(self, lane: Lane, state: State, unscaled: Batch) -> tuple[State, Array]:
        return step(
            state,
            unscaled._replace(x=lane.scaling(unscaled.x)),
            model=self.model,
            loss=lane.stage.loss,
            optimizer=self._optimizer(lane),
        )

    def _optimizer(self, lane: Lane) -> optax.GradientTransformation:
        return optimizers.build(self.optimizer, lane.learning_rate, lane.steps)


class Feeder(Protocol):
    """Brings a group of runs their batches. Arrays have a run on their first axis."""

    def start(self) -> State:
        """Each run's first state."""

    def advance(self, states: State, count: int) -> tuple[State, Array]:
        """Takes `count` steps, at most a chunk, and sums their losses. It consumes `states`.

        A run that has taken all of its steps sees only masked rows, and so stands still.
        """

    def logits(self, variables: Any, index: np.ndarray) -> Array:
        """Each run's logits for its own rows, `index`."""


def shuffle_seed(state: State) -> Array:
    return jax.random.key_data(state.key)[..., 0]
