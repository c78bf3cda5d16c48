"""The memory and time of the losses for large vocabularies, beside optax and plain JAX.

Each command updates its results and the table in docs/losses.md:

    python -m benchmarks.losses memory    # planned for this machine
    python -m benchmarks.losses h100      # planned for an H100, as benchmarks/cards.py describes
    python -m benchmarks.losses time
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from jax import Array, ShapeDtypeStruct

from benchmarks import cards, tables
from experiments import pages
from kdjax import losses

BATCH, CLASSES, TOP_K = (8, 512), 50_257, 20
STUDENT_WIDTH, TEACHER_WIDTH = 384, 768
TEMPERATURE = 2.0
REPEATS = 2

Loss = Callable[..., Array]


class Contender(NamedTuple):
    inputs: str
    name: str
    loss: Loss
    timed: bool = False


def two_lines(student: Array, teacher: Array) -> Array:
    log_q, log_p = (jax.nn.log_softmax(logits / TEMPERATURE) for logits in (student, teacher))
    return TEMPERATURE**2 * (jnp.exp(log_p) * (log_p - log_q)).sum(-1)


def with_optax(student: Array, teacher: Array) -> Array:
    log_q, log_p = (jax.nn.log_softmax(logits / TEMPERATURE) for logits in (student, teacher))
    return TEMPERATURE**2 * optax.losses.kl_divergence_with_log_targets(log_q, log_p)


def through_probabilities(student: Array, teacher: Array) -> Array:
    return losses.kl_loss(student, jax.nn.softmax(teacher), temperature=TEMPERATURE)


def after_layers(loss: Loss) -> Loss:
    return lambda h, w, teacher_h, teacher_w: loss(h @ w, teacher_h @ teacher_w)


def softened(loss: Loss) -> Loss:
    return functools.partial(loss, temperature=TEMPERATURE)


CONTENDERS = [
    Contender("logits", "two lines of JAX", two_lines),
    Contender("logits", "optax", with_optax, timed=True),
    Contender("logits", "`logit_kl_loss`", softened(losses.logit_kl_loss), timed=True),
    Contender("logits", "`kl_loss` of a softmax", through_probabilities),
    Contender("logits", "`js_loss`", softened(losses.js_loss)),
    Contender("top 20", "`top_k_kl_loss`", losses.top_k_kl_loss),
    Contender("layers", "two lines of JAX", after_layers(two_lines)),
    Contender("layers", "optax", after_layers(with_optax), timed=True),
    Contender("layers", "`linear_kl_loss`", softened(losses.linear_kl_loss), timed=True),
]


def shapes(inputs: str, batch: tuple[int, ...] = BATCH) -> list[ShapeDtypeStruct]:
    def floats(*shape: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(shape, jnp.float32)

    logits, top = floats(*batch, CLASSES), floats(*batch, TOP_K)
    widths = STUDENT_WIDTH, TEACHER_WIDTH
    return {
        "logits": [logits, logits],
        "top 20": [logits, top.update(dtype=jnp.int32), top],
        "layers": [x for width in widths for x in (floats(*batch, width), floats(width, CLASSES))],
    }[inputs]


def training_step(contender: Contender) -> Callable[..., object]:
    """The mean loss, and its gradient in all that is the student's."""
    students = (0, 1) if contender.inputs == "layers" else 0
    return jax.value_and_grad(lambda *args: contender.loss(*args).mean(), students)


def memory(card: str | None) -> pd.DataFrame:
    rows = []
    for contender in CONTENDERS:
        step, args = training_step(contender), shapes(contender.inputs)
        program = (
            cards.compile_for(card, step, *args) if card else jax.jit(step).lower(*args).compile()
        )
        plan = program.memory_analysis()
        assert plan is not None
        rows.append((contender.inputs, contender.name, round(plan.temp_size_in_bytes / 2**20)))
    return pd.DataFrame(rows, columns=["inputs", "loss", "mebibytes"])


def times(
    inputs: str, batch: tuple[int, ...] = BATCH, clock: Callable[[], float] = time.perf_counter
) -> pd.DataFrame:
    """The contenders take turns, and each keeps its best time. Their losses must agree."""
    rng = np.random.default_rng(0)
    args = [jnp.asarray(rng.random(x.shape, np.float32) - 0.5) for x in shapes(inputs, batch)]
    programs = {
        contender.name: jax.jit(training_step(contender)).lower(*args).compile()
        for contender in CONTENDERS
        if contender.timed and contender.inputs == inputs
    }
    rows = []
    for name, program in [*programs.items()] * REPEATS:
        start = clock()
        value = float(jax.block_until_ready(program(*args))[0])
        rows.append((inputs, name, clock() - start, value))
    table = pd.DataFrame(rows, columns=["inputs", "loss", "seconds", "value"])
    np.testing.assert_allclose(table["value"], table["value"][0], rtol=1e-3)
    return table.groupby(["inputs", "loss"], sort=False, as_index=False).min()


def write_page() -> None:
    shown = pd.DataFrame([c[:2] for c in CONTENDERS], columns=["inputs", "loss"])
    notes = []
    for name, column, title, form in [
        ("memory", "mebibytes", "MiB, CPU", "{:,.0f}"),
        ("h100", "mebibytes", "MiB, H100", "{:,.0f}"),
        ("time", "seconds", "seconds, CPU", "{:.2f}"),
    ]:
        table = tables.read(f"losses-{name}")
        if table is None:
            notes.append(f'The column "{title}" has not been measured.')
            continue
        text = table[column].map(form.format)
        if name == "time":
            ratio = table[column] / table.groupby("inputs")[column].transform("first")
            text += ratio.map(" ({:.2f}×)".format)
        shown = shown.merge(table[["inputs", "loss"]].assign(**{title: text}), how="left")
        verb = "measured" if name == "time" else "compiled"
        notes.append(f'"{title}" was {verb} on {table["hardware"][0]}.')
    body = "\n".join([pages.markdown(shown, index=False), "", *notes])
    tables.insert("losses.md", "losses", body)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["memory", "h100", "time"])
    measure = parser.parse_args().measure
    if measure == "h100" and not cards.available():
        parser.error("h100 needs the packages in benchmarks/cards.txt")
    if measure == "time":
        table = pd.concat([times("logits"), times("layers")], ignore_index=True)
    else:
        table = memory("H100" if measure == "h100" else None)
    tables.write(f"losses-{measure}", table)
    write_page()


if __name__ == "__main__":
    main()
