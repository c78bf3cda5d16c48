"""The memory and time of the losses for large vocabularies, beside optax and plain JAX.

Each command updates its results, and all but `h100` the tables in docs/results/losses.md:

    python -m benchmarks.losses memory    # planned for this machine
    python -m benchmarks.losses h100      # planned for an H100, as benchmarks/cards.py describes
    python -m benchmarks.losses time
    python -m benchmarks.losses page      # after `h100`, or the GPU command, which runs `prepare`

`prepare` needs only JAX and NumPy, so the rest imports its libraries where it uses them.
"""

import argparse
import functools
import json
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Compiled

from benchmarks import cards
from benchmarks.jobs import Measure, Result
from kdjax import losses

if TYPE_CHECKING:
    import pandas as pd

TOP_K = 20
TEMPERATURE = 2.0

Loss = Callable[..., Array]


class Size(NamedTuple):
    batch: tuple[int, ...]
    student_width: int
    teacher_width: int
    classes: int
    dtype: str

    def __str__(self) -> str:
        return (
            f"For {np.prod(self.batch):,} tokens and {self.classes:,} classes in {self.dtype}, "
            f"with {self.student_width:,} features in the student and {self.teacher_width:,} in "
            "the teacher:"
        )


GPT2 = Size((8, 512), 384, 768, 50_257, "float32")
LLAMA = Size((4, 2048), 4096, 4096, 128_256, "bfloat16")
TINY = Size((2, 8), 8, 8, 64, "bfloat16")


class Contender(NamedTuple):
    """Of those with the same `inputs`, the first is the plain form that the others are held to."""

    inputs: str
    name: str
    loss: Loss
    timed: bool = True  # on a CPU, where timing them all would take too long

    def __str__(self) -> str:
        return f"{self.inputs}: {self.name}"


def log_probs(logits: Array) -> Array:
    return jax.nn.log_softmax(logits.astype(jnp.float32) / TEMPERATURE)


def two_lines(student: Array, teacher: Array) -> Array:
    log_q, log_p = log_probs(student), log_probs(teacher)
    return TEMPERATURE**2 * (jnp.exp(log_p) * (log_p - log_q)).sum(-1)


def with_optax(student: Array, teacher: Array) -> Array:
    from optax.losses import kl_divergence_with_log_targets

    return TEMPERATURE**2 * kl_divergence_with_log_targets(log_probs(student), log_probs(teacher))


def through_probabilities(student: Array, teacher: Array) -> Array:
    return losses.kl_loss(student, jax.nn.softmax(teacher), temperature=TEMPERATURE)


def top_k_after_layer(features: Array, kernel: Array, ids: Array, listed: Array) -> Array:
    return losses.top_k_kl_loss(features @ kernel, ids, listed)


def after_layers(loss: Loss) -> Loss:
    return lambda h, w, teacher_h, teacher_w: loss(h @ w, teacher_h @ teacher_w)


def softened(loss: Loss) -> Loss:
    return functools.partial(loss, temperature=TEMPERATURE)


CONTENDERS = [
    Contender("logits", "two lines of JAX", two_lines),
    Contender("logits", "optax", with_optax, timed=False),
    Contender("logits", "`logit_kl_loss`", softened(losses.logit_kl_loss)),
    Contender("logits", "`kl_loss` of a softmax", through_probabilities, timed=False),
    Contender("logits", "`js_loss`", softened(losses.js_loss), timed=False),
    Contender("logits, top 20", "`top_k_kl_loss`", losses.top_k_kl_loss, timed=False),
    Contender("layers", "two lines of JAX", after_layers(two_lines)),
    Contender("layers", "optax", after_layers(with_optax)),
    Contender("layers", "`linear_kl_loss`", softened(losses.linear_kl_loss)),
    Contender("layers", "`mean_linear_kl_loss`", softened(losses.mean_linear_kl_loss)),
    Contender("layer, top 20", "`top_k_kl_loss`", top_k_after_layer),
    Contender("layer, top 20", "`linear_top_k_kl_loss`", losses.linear_top_k_kl_loss),
]
ON_A_CARD = [contender for contender in CONTENDERS if contender.name != "optax"]


def arguments(inputs: str, size: Size) -> list[Array]:
    """Random ones, for which logits have a standard deviation of 2."""
    keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), 4))

    def random(*shape: int, scale: float = 2) -> Array:
        bound = scale * 3**0.5
        return jax.random.uniform(next(keys), shape, minval=-bound, maxval=bound).astype(size.dtype)

    def outputs(width: int) -> list[Array]:
        if inputs.startswith("logits"):
            return [random(*size.batch, size.classes)]
        return [random(*size.batch, width), random(width, size.classes, scale=width**-0.5)]

    student = outputs(size.student_width)
    if "top" not in inputs:
        return student + outputs(size.teacher_width)
    ids = jax.random.randint(next(keys), (*size.batch, TOP_K), 0, size.classes)
    return [*student, ids, jnp.full(ids.shape, np.log(0.7 / TOP_K), jnp.float32)]


def compiled(contender: Contender, size: Size, card: str | None = None) -> Compiled:
    """The mean loss, and its gradient in all that is the student's."""
    students = 0 if contender.inputs.startswith("logits") else (0, 1)
    step = jax.value_and_grad(lambda *args: contender.loss(*args).mean(), students)
    args = jax.eval_shape(lambda: arguments(contender.inputs, size))
    return cards.compile_for(card, step, *args) if card else jax.jit(step).lower(*args).compile()


def mebibytes(program: Compiled) -> int:
    plan = program.memory_analysis()
    assert plan is not None
    return round(plan.temp_size_in_bytes / 2**20)


def seconds(
    programs: dict[Contender, Compiled],
    size: Size,
    rounds: int,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[Contender, list[float]]:
    """Those with the same inputs take turns, and their losses must agree."""
    taken: dict[Contender, list[float]] = {contender: [] for contender in programs}
    for inputs in dict.fromkeys(contender.inputs for contender in programs):
        args, values = jax.block_until_ready(arguments(inputs, size)), []
        for contender in [c for c in programs if c.inputs == inputs] * rounds:
            start = clock()
            value = float(jax.block_until_ready(programs[contender](*args))[0])
            taken[contender].append(clock() - start)
            if contender.name != "`js_loss`":
                values.append(value)
        np.testing.assert_allclose(
            values, values[0], rtol=1e-4 if size.dtype == "float32" else 1e-2
        )
    return taken


def prepare(quick: bool) -> Measure:
    size = TINY if quick else LLAMA
    programs = {contender: compiled(contender, size) for contender in ON_A_CARD}

    def measure() -> Result:
        milliseconds = {
            str(contender): [round(1e3 * took, 3) for took in rounds[1:]]  # after one to warm up
            for contender, rounds in seconds(programs, size, rounds=4).items()
        }
        plain = min(milliseconds["layers: two lines of JAX"])
        return {
            "hardware": f"{jax.devices()[0].device_kind}, jax {jax.__version__}",
            "milliseconds": milliseconds,
            "mebibytes": {str(who): mebibytes(program) for who, program in programs.items()},
            "speedup": round(plain / min(milliseconds["layers: `mean_linear_kl_loss`"]), 3),
        }

    return measure


def table_of(contenders: Sequence[Contender], **columns: Sequence[object]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame([c[:2] for c in contenders], columns=["inputs", "loss"]).assign(**columns)


def memory(contenders: Sequence[Contender], size: Size, card: str | None) -> "pd.DataFrame":
    return table_of(contenders, mebibytes=[mebibytes(compiled(c, size, card)) for c in contenders])


def times(size: Size = GPT2, clock: Callable[[], float] = time.perf_counter) -> "pd.DataFrame":
    programs = {contender: compiled(contender, size) for contender in CONTENDERS if contender.timed}
    taken = seconds(programs, size, rounds=2, clock=clock)
    return table_of(list(taken), seconds=[min(rounds) for rounds in taken.values()])


def shown(contenders: Sequence[Contender], columns: dict[str, "pd.DataFrame | None"]) -> str:
    """A table of the figures that have been recorded, and where each column came from."""
    from experiments import pages

    whole, notes = table_of(contenders), []
    for title, table in columns.items():
        if table is None:
            notes.append(f'"{title}" is unmeasured.')
            continue
        if "mebibytes" in table:
            verb, text = "compiled", table["mebibytes"].map("{:,.0f}".format)
        else:
            ratio = table["seconds"] / table.groupby("inputs")["seconds"].transform("first")
            verb, text = "measured", table["seconds"].map("{:.3g}".format)
            text += ratio.map(" ({:.2f}×)".format)
        whole = whole.merge(table[["inputs", "loss"]].assign(**{title: text}), how="left")
        notes.append(f'"{title}" was {verb} on {table["hardware"][0]}.')
    return "\n".join([pages.markdown(whole, index=False), "", *notes])


def write_page() -> None:
    from benchmarks import tables

    path = tables.FOLDER / "gpu.json"
    job = json.loads(path.read_text()).get("losses", {}) if path.exists() else {}
    on_card = None
    if "milliseconds" in job:
        best = [min(job["milliseconds"][str(contender)]) / 1e3 for contender in ON_A_CARD]
        on_card = table_of(ON_A_CARD, seconds=best).assign(hardware=job["hardware"])
    small = {
        "MiB, CPU": tables.read("losses-memory"),
        "MiB, H100": tables.read("losses-h100"),
        "seconds, CPU": tables.read("losses-time"),
    }
    large = {"MiB, H100": tables.read("losses-h100-bfloat16"), "seconds, GPU": on_card}
    parts = [str(GPT2), shown(CONTENDERS, small), str(LLAMA), shown(ON_A_CARD, large)]
    tables.insert("losses.md", "losses", "\n\n".join(parts))


def main() -> None:
    from benchmarks import tables

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["memory", "h100", "time", "page"])
    match parser.parse_args().measure:
        case "memory":
            tables.write("losses-memory", memory(CONTENDERS, GPT2, None))
        case "h100":
            if not cards.available():
                parser.error("h100 needs the packages in benchmarks/cards.txt")
            tables.write("losses-h100", memory(CONTENDERS, GPT2, "H100"))
            tables.write("losses-h100-bfloat16", memory(ON_A_CARD, LLAMA, "H100"))
            return  # That environment has no libraries for the page.
        case "time":
            tables.write("losses-time", times())
    write_page()


if __name__ == "__main__":
    main()
