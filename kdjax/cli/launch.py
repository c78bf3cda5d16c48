"""Joins the other processes of a sweep, through `jax.distributed`."""

import os
import re
from typing import Any

import jax

from kdjax import runtime
from kdjax.errors import InputError

_HEARTBEAT_SECONDS = 20


def join_hosts(
    distributed: bool, coordinator: str | None, processes: int | None, process_id: int | None
) -> int:
    """This process's number, which is 0 for the one that writes and for one that is alone."""
    by_hand = (coordinator, processes, process_id) != (None, None, None)
    if not distributed and not by_hand:
        return 0
    place = _place(coordinator, processes, process_id) if by_hand else {}
    runtime.use_every_core()
    # The hosts share no computation, so they need no collectives and no ports for them.
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    try:
        jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_SECONDS, **place)
    except ValueError as error:
        raise InputError(
            f"--distributed found no launcher ({error}) Start each process with srun, mpirun or "
            "on a TPU pod, or give --coordinator, --processes and --process-id."
        ) from error
    return jax.process_index()


def _place(
    coordinator: str | None, processes: int | None, process_id: int | None
) -> dict[str, Any]:
    if coordinator is None or processes is None or process_id is None:
        raise InputError("--coordinator, --processes and --process-id go together.")
    if not (port := re.fullmatch(r"\S+:(\d+)", coordinator)) or not 0 < int(port[1]) < 2**16:
        raise InputError(f"--coordinator is HOST:PORT, such as 10.0.0.1:8476, not {coordinator}.")
    if process_id >= processes:
        raise InputError(f"--process-id counts from 0, so it must be under {processes}.")
    return {
        "coordinator_address": coordinator,
        # JAX would listen on every interface, and its service has no password.
        "coordinator_bind_address": os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", coordinator),
        "num_processes": processes,
        "process_id": process_id,
        "cluster_detection_method": "deactivate",
    }
