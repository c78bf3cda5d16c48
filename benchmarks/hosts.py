"""Signals one of two hosts on loopback, times the other's end, and resumes the sweep on both."""

import itertools
import signal
import socket
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks import digits_sweep as sweep
from benchmarks import tables

_POLL_SECONDS = 0.05


def _devices(count: int) -> dict[str, str]:
    return {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}


def _start_both(out: Path) -> list[sweep.Process]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    variables = {"JAX_COORDINATOR_BIND_ADDRESS": address, **_devices(2)}
    flags = f"--coordinator {address} --processes 2 --process-id"
    return [sweep.start(out, f"{flags} {host}", **variables) for host in range(2)]


def _trial(out: Path, alone: Path, victim: int, number: signal.Signals) -> dict[str, Any]:
    hosts = _start_both(out)
    try:
        while len(sweep.saves(out)) < 2 and hosts[0].poll() is None:
            time.sleep(_POLL_SECONDS)
        hosts[victim].send_signal(number)
        start = time.monotonic()
        hosts[1 - victim].communicate(timeout=600)
        seconds = time.monotonic() - start
        hosts[victim].communicate(timeout=600)
    finally:
        for host in hosts:
            host.kill()
    share = sweep.steps_saved(out) / sweep.steps_saved(alone)
    for host in _start_both(out):
        sweep.finish(host)
    return {
        "signal": number.name,
        "host": victim,
        "other_ended_seconds": seconds,
        "share_saved": share,
        "identical": sweep.result(out) == sweep.result(alone),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        sweep.write_files(folder := Path(name))
        sweep.finish(sweep.start(alone := folder / "alone", **_devices(4)))
        cases = itertools.product((signal.SIGKILL, signal.SIGTERM), range(2))
        rows = [_trial(folder / f"{number}-{host}", alone, host, number) for number, host in cases]
    tables.write("hosts", pd.DataFrame(rows))


if __name__ == "__main__":
    main()
