"""Real processes of the command line, which meet on loopback."""

import io
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kdjax
from kdjax.cli import main

SWEEP = (
    "sweep data.csv --teacher a.csv --teacher b.csv --method tc --set hidden=4 --steps 400 "
    "--set trust_steps=20 --set trust_epochs=1 --seeds 2 --grid learning_rate=0.01,0.03 "
    "--validation data.csv --batch-size 4"
)
# The machine's speed must not decide where a signal finds the sweep.
SLOWED = """
import sys, time
from kdjax.cli import launch, main
from kdjax.progress import Progress

def start(self, stage, *steps):
    Progress.advance = lambda *_: stage and time.sleep(float(sys.argv[1]))

Progress.start = start
launch._HEARTBEAT_SECONDS = 8
sys.exit(main(sys.argv[2:]))
"""
ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")} | {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "2",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "true",
    "PYTHONPATH": str(Path(kdjax.__file__).parents[1]),
}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


@pytest.fixture
def launch(blobs, blob_teacher, tmp_path, monkeypatch):
    """Starts two hosts with two devices each."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kdjax.runtime.cache_compilations", lambda: None)
    x, y = blobs
    pd.DataFrame(x).add_prefix("x").assign(label=y).to_csv("data.csv", index=False)
    for name, classes in {"a": [0, 1], "b": [1, 2, 3]}.items():
        probs = pd.DataFrame(blob_teacher(classes).predict(x), columns=classes)
        probs.to_csv(f"{name}.csv", index=False)
    environment = ENVIRONMENT | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled")}
    started = []

    def launch(pause=0):
        address = free_address()
        # `--coordinator` also switches off cluster detection.
        flags = f"{SWEEP} --out out --coordinator {address} --processes 2 --process-id".split()
        for number in "01":
            started.append(
                subprocess.Popen(
                    [sys.executable, "-c", SLOWED, str(pause), *flags, number],
                    env=environment | {"JAX_COORDINATOR_BIND_ADDRESS": address},
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
        return started[-2:]

    yield launch
    for process in started:
        process.kill()
        process.communicate()


def wait_for_the_last_stage(hosts):
    while not list(Path().glob("out/checkpoint/finished-*/index.json")):
        assert [host.poll() for host in hosts] == [None, None]
        time.sleep(0.1)


@pytest.mark.slow
def test_two_hosts_survive_a_kill_and_give_the_table_of_one(launch):
    first, second = hosts = launch(pause=3)
    wait_for_the_last_stage(hosts)
    second.send_signal(signal.SIGKILL)
    assert first.wait(timeout=60) != 0
    assert not Path("out/runs.csv").exists()

    printed = [host.communicate(timeout=240)[0] for host in launch()]
    assert "val_accuracy" in printed[0] and not printed[1]
    assert main(f"{SWEEP} --out alone".split()) == 0
    shared, alone = (pd.read_csv(f"{folder}/runs.csv") for folder in ("out", "alone"))
    pd.testing.assert_frame_equal(shared, alone, rtol=1e-4, atol=1e-6)
    x = pd.read_csv("data.csv")
    probs = [kdjax.load(f"{folder}/student").predict_proba(x) for folder in ("out", "alone")]
    np.testing.assert_allclose(*probs, atol=1e-4)


ALONE = """
import sys, warnings
import jax, numpy as np
address, host = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize(
    address, 2, host, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
import kdjax
from kdjax.checkpoint import hosts

def fit(seed):
    with warnings.catch_warnings(record=True) as said:
        student = kdjax.fit(np.eye(4), [0, 1, 0, 1], method="supervised", steps=2, seed=seed)
    print(student.predict_proba(np.eye(4))[0, 0], any("alone" in str(w.message) for w in said))

if host == 1:
    hosts._MEETING_SECONDS = 0.2
    fit(1)
hosts._MEETING_SECONDS = 120
fit(0)
"""


@pytest.mark.slow
def test_a_fit_on_one_host_trains_alone_and_leaves_the_hosts_in_step():
    address = free_address()
    command = [sys.executable, "-c", ALONE, address]
    options = {"env": ENVIRONMENT, "stdout": subprocess.PIPE, "text": True}
    hosts = [subprocess.Popen([*command, host], **options) for host in "01"]
    try:
        (shared,), (alone, same) = (h.communicate(timeout=240)[0].splitlines() for h in hosts)
    finally:
        for host in hosts:
            host.kill()
    assert shared == same
    assert (shared.split()[1], alone.split()[1]) == ("False", "True")


PRUNED = """
import sys
import jax, numpy as np
if len(sys.argv) > 1:
    address, host = sys.argv[1], int(sys.argv[2])
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(
        address, 2, host, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
import kdjax

y = np.arange(120) % 4
x = np.random.default_rng(0).normal(size=(120, 4)) + np.eye(4)[y]
grid = {"learning_rate": [1e30, *np.geomspace(1e-4, 3, 26)]}
options = {"method": "supervised", "hidden": 8, "steps": 54, "metric": "log_loss", "devices": 1}
print(kdjax.sweep(x, y, grid=grid, prune=3, patience=3, **options).table.to_csv(), end="")
"""


@pytest.mark.slow
def test_hosts_prune_and_stop_as_one_does():
    address = free_address()
    options = {"env": ENVIRONMENT, "stdout": subprocess.PIPE, "text": True}
    flags = [[], [address, "0"], [address, "1"]]
    hosts = [subprocess.Popen([sys.executable, "-c", PRUNED, *own], **options) for own in flags]
    try:
        alone, first, second = (host.communicate(timeout=240)[0] for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    assert first == second
    alone, first = (pd.read_csv(io.StringIO(text)) for text in (alone, first))
    assert alone[["diverged", "pruned", "stopped"]].any().all()
    pd.testing.assert_frame_equal(first, alone, rtol=1e-3)


BUDGETED = """
import sys
import jax, numpy as np
address, host = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize(
    address, 2, host, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
import kdjax

x, sent = np.random.default_rng(0).normal(size=(100, 3)), []

def teacher(rows):
    sent.append(len(rows))
    return np.eye(3)[rows.argmax(1)]

for queries in (20, 300):
    options = {"method": "uhc", "hidden": 8, "steps": 10, "seeds": 2, "devices": 1}
    result = kdjax.sweep(x, teachers=[teacher], queries=queries, **options)
    print(*result.queries.values(), *result.table["train_loss"])
print(sum(sent))
"""


@pytest.mark.slow
def test_hosts_share_one_budget():
    address = free_address()
    options = {"env": ENVIRONMENT, "stdout": subprocess.PIPE, "text": True}
    hosts = [
        subprocess.Popen([sys.executable, "-c", BUDGETED, address, n], **options) for n in "01"
    ]
    try:
        first, second = (host.communicate(timeout=240)[0].splitlines() for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    assert first[:2] == second[:2]
    assert [line.split()[0] for line in first[:2]] == ["20", "300"]
    assert (first[2], second[2]) == ("320", "0")
