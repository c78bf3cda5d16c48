"""What the runs of a group have in common, and the numbers in which they differ."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from kdjax.models import Model, Outputs
from kdjax.problem.scaling import Scaling
from kdjax.training import optimizer as optimizers
from kdjax.training.layout import Layout
from kdjax.training.options import PRECISIONS
from kdjax.training.runs import RunStage, Weighted
from kdjax.training.stage import Stage
from kdjax.training.step import Batch, State, init, step


class Hyperparameters(NamedTuple):
    """One run's numbers, which are traced, so that runs stack into a `vmap`.

    Attributes:
        table: The place of the run's examples in `Tables`.
        num_rows: How many examples it has.
    """

    stage: Stage
    seed: chex.Numeric
    stage_index: chex.Numeric
    learning_rate: chex.Numeric
    weight_decay: chex.Numeric
    warmup: chex.Numeric
    steps: chex.Numeric
    scaling: Scaling
    table: chex.Numeric
    num_rows: chex.Numeric

    @classmethod
    def of(cls, member: RunStage, table: int = 0) -> "Hyperparameters":
        return cls(
            stage=jax.tree.map(lambda x: np.float32(x) if np.ndim(x) == 0 else x, member.stage),
            seed=np.uint32(member.run.seed),
            stage_index=np.int32(member.index),
            learning_rate=np.float32(member.run.training.learning_rate),
            weight_decay=np.float32(member.run.training.weight_decay),
            warmup=np.float32(member.run.training.warmup),
            steps=np.int32(member.steps),
            scaling=member.run.problem.scaling,
            table=np.int32(table),
            num_rows=np.int32(len(member.examples.rows)),
        )


class Mixed(struct.PyTreeNode):
    """A batch's targets, where its rows are mixtures. The stage sees only the targets.

    Attributes:
        shares: `[rows, parts]`. Part `k` of a row is from the row that is `k` places before it.
        saved: Which columns of the answers are about the rows as they were.
    """

    targets: chex.ArrayTree | None
    shares: Array
    saved: tuple[bool, ...] = struct.field(pytree_node=False)


class Program(NamedTuple):
    """All that a compilation depends on, apart from shapes. Its methods are those of one run.

    Its states hold their random key as plain numbers, which the host can read and save.

    Attributes:
        chunk: The most steps in a compiled call.
    """

    model: Model
    optimizer: optimizers.Optimizer
    precision: str | None
    batch_size: int
    chunk: int
    layout: Layout

    def init(self, run: Hyperparameters, example: Batch) -> State:
        """A first state, from one unscaled example."""
        batch = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.batch_size, *x.shape)), example)
        state = init(
            _unweighted(batch)._replace(x=run.scaling(batch.x)),
            model=self.model,
            optimizer=self._optimizer(run),
            key=jax.random.fold_in(jax.random.key(run.seed), run.stage_index),
            init_extra=run.stage.init_extra,
        )
        return state._replace(key=jax.random.key_data(state.key))

    def advance(
        self,
        run: Hyperparameters,
        state: State,
        batch_at: Callable[[Array | int], Batch],
        count: Array,
    ) -> tuple[State, Array]:
        """Steps on `batch_at(0)` to `batch_at(count - 1)`, and sums the losses.

        Past its own count, a run stands still for the others of its tile.
        """

        def body(index: Array | int, carry: tuple[State, Array]) -> tuple[State, Array]:
            state, total = carry
            with jax.named_scope("batch"):
                batch = self.layout.by_rows(batch_at(index))
            chex.assert_tree_shape_prefix(batch, (self.batch_size,))
            state, loss = step(
                state,
                batch._replace(mask=batch.mask & (index < count)),
                model=self.model,
                loss=functools.partial(_mixed_loss, run.stage),
                optimizer=self._optimizer(run, state.step),
            )
            return state, total + loss.astype(np.float32)

        first = (state._replace(key=jax.random.wrap_key_data(state.key)), jnp.float32(0))
        with self._products():
            if self.chunk == 1:
                last, loss = body(0, first)
            else:
                stop = self.layout.most(count) if self.layout.loop == "counted" else self.chunk
                last, loss = jax.lax.fori_loop(0, stop, body, first)
        return last._replace(key=state.key), loss

    def _optimizer(
        self, run: Hyperparameters, step: chex.Numeric = 0
    ) -> optax.GradientTransformation:
        return optimizers.build(
            self.optimizer, run.learning_rate, run.steps, run.weight_decay, run.warmup, step
        )

    def _products(self) -> contextlib.AbstractContextManager[object]:
        if self.precision is None:
            return contextlib.nullcontext()
        return jax.default_matmul_precision(PRECISIONS[self.precision])


def _unweighted(batch: Batch) -> Batch:
    weighted = isinstance(batch.targets, Weighted)
    return batch._replace(targets=batch.targets.targets) if weighted else batch


def _mixed_loss(stage: Stage, outputs: Outputs, extra: chex.ArrayTree, batch: Batch) -> Array:
    """A mixed row's loss is the mixture of its parts' losses, so any method can take it."""
    if not isinstance(mixed := batch.targets, Mixed):
        return _weighted_loss(stage, outputs, extra, batch)
    losses = []
    for apart in range(mixed.shares.shape[1]):
        labels, targets, teachers = jax.tree.map(
            functools.partial(jnp.roll, shift=apart, axis=0),
            (batch.labels, mixed.targets, batch.teachers),
        )
        if teachers is not None:
            probs = jnp.where(np.array([mixed.saved]), teachers.probs, batch.teachers.probs)
            teachers = teachers.replace(probs=probs)
        part = batch._replace(labels=labels, targets=targets, teachers=teachers)
        losses.append(_weighted_loss(stage, outputs, extra, part))
    if losses[0].shape != batch.mask.shape:
        return losses[0]
    return (mixed.shares * jnp.stack(losses, axis=1)).sum(1)


def _weighted_loss(stage: Stage, outputs: Outputs, extra: chex.ArrayTree, batch: Batch) -> Array:
    losses = stage.loss(outputs, extra, _unweighted(batch))
    # A loss of the wrong shape is left for `step` to refuse, where a product would broadcast it.
    if isinstance(batch.targets, Weighted) and losses.shape == batch.mask.shape:
        return losses * batch.targets.weights
    return losses
