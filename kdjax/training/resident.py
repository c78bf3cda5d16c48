"""The compiled programs that train a group of runs on rows that stay on the device."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kdjax.models import Model
from kdjax.rows import Rows, Scaling
from kdjax.teachers import Answers
from kdjax.training import optimizer as optimizers
from kdjax.training.layout import Layout
from kdjax.training.shuffle import batch_positions
from kdjax.training.stage import Stage
from kdjax.training.trained import predict
from kdjax.training.update import Batch, State, init, step


class Program(NamedTuple):
    """All that a compilation depends on, apart from shapes."""

    model: Model
    optimizer: optimizers.Optimizer
    batch_size: int
    chunk: int
    layout: Layout


class Lane(NamedTuple):
    """The numbers in which a run differs from the others in its group."""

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


class Feed(NamedTuple):
    """What all runs share."""

    rows: Rows
    answers: Answers | None
    tables: Tables


def _gather(lane: Lane, feed: Feed, positions: Array, mask: Array) -> Batch:
    index, labels, targets = jax.tree.map(lambda x: x[lane.table, positions], feed.tables)
    (x, lengths), teachers = jax.tree.map(lambda x: x[index], (feed.rows, feed.answers))
    return Batch(lane.scaling(x), mask, labels, teachers, targets, lengths)


@functools.partial(jax.jit, static_argnums=0)
def start(program: Program, lanes: Lane, feed: Feed) -> State:
    """Each run's first state."""

    def start_one(lane: Lane, feed: Feed) -> State:
        first = jnp.zeros(program.batch_size, jnp.int32)
        return init(
            _gather(lane, feed, first, first == 0),
            model=program.model,
            optimizer=optimizers.build(program.optimizer, lane.learning_rate, lane.steps),
            key=jax.random.fold_in(jax.random.key(lane.seed), lane.stage_index),
            init_extra=lane.stage.init_extra,
        )

    return program.layout.over_runs(start_one)(lanes, feed)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def advance(
    program: Program, states: State, lanes: Lane, feed: Feed, count: Any
) -> tuple[State, Array]:
    """Takes `count` steps, at most `program.chunk`, and sums their losses.

    A run that has taken all of its steps sees only masked rows, and so stands still.
    """

    def advance_one(run: tuple[State, Lane], shared: tuple[Feed, Array]) -> tuple[State, Array]:
        (state, lane), (feed, count) = run, shared
        optimizer = optimizers.build(program.optimizer, lane.learning_rate, lane.steps)
        steps = state.step + jnp.arange(program.chunk, dtype=jnp.int32)
        seed = jax.random.key_data(state.key)[0]
        positions, masks = batch_positions(seed, steps, lane.num_rows, program.batch_size)
        masks &= (steps < jnp.minimum(lane.steps, state.step + count))[:, None]

        def body(index: Any, carry: tuple[State, Array]) -> tuple[State, Array]:
            state, total = carry
            batch = _gather(lane, feed, positions[index], masks[index])
            state, loss = step(
                state, batch, model=program.model, loss=lane.stage.loss, optimizer=optimizer
            )
            return state, total + loss.astype(total.dtype)

        carry = (state, jnp.float32(0))
        if program.layout.loop == "host":
            return body(0, carry)
        stop = count if program.layout.loop == "counted" else program.chunk
        return jax.lax.fori_loop(0, stop, body, carry)

    return program.layout.over_runs(advance_one)((states, lanes), (feed, count))


@functools.partial(jax.jit, static_argnums=(0, 1))
def logits(
    model: Model, layout: Layout, variables: Any, scaling: Scaling, index: Any, rows: Rows
) -> Array:
    """Each run's logits for its own rows, `index`."""

    def logits_one(run: Any, rows: Rows) -> Array:
        variables, scaling, index = run
        return predict(model, variables, scaling, *rows.take(index)).logits

    return layout.over_runs(logits_one)((variables, scaling, index), rows)
