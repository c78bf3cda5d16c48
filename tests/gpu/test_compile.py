"""Compiles for the card that KDJAX_CARD names, with none present. See `.ci/compile-for-gpu`."""

import functools
import os
import re

import jax
import numpy as np
import pytest

import kdjax
from benchmarks import cards
from kdjax.kernels import Cell, fused, lstm
from kdjax.models.catalogue import MODELS
from kdjax.training import engine, feeders, layout

CARD = os.environ.get("KDJAX_CARD")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not cards.available(), reason="needs the CUDA plugin"),
    pytest.mark.skipif(CARD is None, reason="set KDJAX_CARD to a card, such as H100"),
]

RUNS_A_CARD = 64
BATCH_SIZE = 64
# A student that is not listed gets sequences.
ROW_SHAPES = {"mlp": (784,), "cnn": (28, 28, 1), "resnet": (64, 64, 3)}
SEQUENCES = (96, 1)
# Two blocks have ResNet-50's kinds of operation, and compile in seconds rather than minutes.
SETTINGS = {"resnet": {"depths": (1, 1), "widths": (256, 512)}}

COLLECTIVE = r"all-reduce|all-gather|all-to-all|reduce-scatter|collective-(?:permute|broadcast)"
TO_HOST = r"conditional|infeed|outfeed|send|recv"


@pytest.fixture(autouse=True)
def _as_users_compile(optimised, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    with jax.default_matmul_precision(None), cards.pretending(CARD):
        yield


def spills(capfd):
    """For each Mosaic kernel that is new to the process, the bytes of registers that it spills."""
    return [int(size) for size in re.findall(r"(\d+) bytes spill stores", capfd.readouterr().out)]


def compile_lstm(hidden, features):
    """In the form with the most registers: unrolled, with lengths and the input's gradient."""

    def loss(cell, x, lengths):
        return lstm([(cell, cell)], x, lengths).sum()

    def runs(*shape, dtype="float32"):
        return jax.ShapeDtypeStruct((RUNS_A_CARD, *shape), dtype)

    cell = Cell(runs(features, 4 * hidden), runs(hidden, 4 * hidden), runs(4 * hidden))
    x, lengths = runs(BATCH_SIZE, 96, features), runs(BATCH_SIZE, dtype="int32")
    cards.compile_for(CARD, jax.vmap(jax.grad(loss, (0, 1))), cell, x, lengths)


# The widest inputs that stay in registers, and then two that XLA multiplies beforehand.
@pytest.mark.parametrize(("hidden", "features"), [(1, 10), (8, 8), (16, 4), (16, 8), (32, 1)])
def test_the_fused_lstm_does_not_spill(hidden, features, capfd):
    compile_lstm(hidden, features)
    assert spills(capfd) == [0, 0]


def test_a_spill_would_be_seen(monkeypatch, capfd):
    monkeypatch.setattr(fused, "_CAPACITY", 99)
    compile_lstm(1, 24)
    assert max(spills(capfd)) > 0


class Reached(Exception):
    """Carries the arguments of the engine's first chunk out of the sweep."""


def first_chunk(monkeypatch, name, count):
    """Runs `kdjax.sweep` up to its first chunk on `count` cards, which hold only shapes."""

    def shapes(tree, sharding):
        types = jax.tree.map(jax.typeof, tree)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), types
        )

    def first_states(program, *args):
        states = jax.eval_shape(functools.partial(feeders.first_states, program), *args)
        return program.layout.per_run(states)

    def reached(*args):
        raise Reached(*args)

    monkeypatch.setattr(layout, "_memory", lambda _: 0.75 * cards.CARDS[CARD].memory_bytes)
    monkeypatch.setattr(layout.Layout, "shared", lambda self, x: shapes(x, self._sharding()))
    monkeypatch.setattr(
        layout.Layout, "per_run", lambda self, x: shapes(x, self._sharding("devices"))
    )
    monkeypatch.setattr(engine, "first_states", first_states)
    advance = feeders._advance.__wrapped__
    monkeypatch.setattr(feeders, "_advance", reached)

    rng = np.random.default_rng(0)
    x = rng.standard_normal((4 * BATCH_SIZE, *ROW_SHAPES.get(name, SEQUENCES)), np.float32)
    with pytest.raises(Reached) as caught:
        kdjax.sweep(
            x,
            teachers=[kdjax.Teacher.from_probs(rng.dirichlet(np.ones(10), len(x)))],
            model=MODELS[name](**SETTINGS.get(name, {})),
            method="uhc",
            seeds=RUNS_A_CARD * count,
            batch_size=BATCH_SIZE,
            devices=cards.devices(CARD, count),
        )
    program, *args = caught.value.args
    return program, jax.jit(functools.partial(advance, program), donate_argnums=0).lower(*args)


@pytest.mark.parametrize("count", [1, 8] if CARD == "H100" else [1])
@pytest.mark.parametrize("name", MODELS)
def test_a_sweeps_chunk(name, count, monkeypatch, capfd):
    program, lowered = first_chunk(monkeypatch, name, count)
    assert program.layout.mesh.size == count and program.chunk > 1
    compiled = lowered.compile({"xla_gpu_fail_ptx_compilation_on_register_spilling": True})
    assert not any(spills(capfd))
    text = compiled.as_text()
    assert name != "lstm" or "mosaic_gpu" in text

    assert not re.findall(rf" (?:{COLLECTIVE}|{TO_HOST})(?:-start)?\(", text)
    assert not re.findall(r'custom_call_target="\w*(?:callback|Host)\w*"', text)
    # Unless a loop's count is known, the host waits for its condition at every turn.
    loops = [line for line in text.splitlines() if " while(" in line]
    assert loops and all("known_trip_count" in loop for loop in loops)

    tables = jax.tree.leaves(lowered.args_info[0][2])
    data = sum(np.prod(array.shape) * array.dtype.itemsize for array in tables)
    ratio = (cards.planned_bytes(compiled) - data) / program.layout.planned_bytes
    print(f"XLA plans {ratio:.2f} of the layout's {program.layout.planned_bytes >> 20} MB")
    assert ratio == pytest.approx(1, abs=0.25)
