"""What JAX is told under each launcher. No process is started, and no socket is opened."""

import os
from types import SimpleNamespace

import jax
import pytest

from kdjax.cli import launch
from kdjax.errors import InputError

MPI = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
TWO_HOSTS = MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
SLURM = {
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_NTASKS": "4",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "1",
}


@pytest.fixture
def join(monkeypatch):
    def join(environment, coordinator=None, mpi4py=None):
        given = {}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment)
            patch.setattr(launch, "find_spec", lambda name: mpi4py)
            patch.setattr(jax.config, "update", lambda *setting: None)
            patch.setattr(jax.distributed, "initialize", given.update)
            patch.setattr(jax, "process_index", lambda: 0)
            launch.join_hosts(True, coordinator, None, None)
        del given["heartbeat_timeout_seconds"]
        return given

    return join


def test_open_mpi_5_is_numbered_from_its_variables(join):
    assert join(TWO_HOSTS | SLURM, "127.0.0.1:8476") == {
        "coordinator_address": "127.0.0.1:8476",
        "coordinator_bind_address": "127.0.0.1:8476",
        "num_processes": 4,
        "process_id": 3,
        "local_device_ids": [1],
        "cluster_detection_method": "deactivate",
    }


def test_open_mpi_5_on_one_host_meets_on_loopback(join):
    def address(job, rank):
        own = {"PMIX_NAMESPACE": job, "OMPI_COMM_WORLD_RANK": rank}
        return join(MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"} | own)["coordinator_bind_address"]

    assert address("a", "0").startswith("127.0.0.1:")
    assert address("a", "0") == address("a", "1") != address("b", "0")


def test_open_mpi_5_on_several_hosts_needs_an_address_or_mpi4py(join):
    assert join(TWO_HOSTS, mpi4py=True)["cluster_detection_method"] == "mpi4py"
    with pytest.raises(InputError, match=r"Add --coordinator HOST:PORT.*or install mpi4py"):
        join(TWO_HOSTS)


def test_open_mpi_4_and_other_clusters_are_left_to_jax(join):
    assert join(TWO_HOSTS | {"OMPI_MCA_orte_hnp_uri": "1.0"}) == {"local_device_ids": [1]}
    assert join({}) == {}


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        ({"SLURM_NTASKS": "2", "SLURM_LOCALID": "0", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, []),
        ({"SLURM_STEP_TASKS_PER_NODE": "3,1"}, []),
        ({"SLURM_GPUS_PER_TASK": "2", "CUDA_VISIBLE_DEVICES": "2,3"}, []),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x2)", "CUDA_VISIBLE_DEVICES": "3"}, []),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x2)", "CUDA_VISIBLE_DEVICES": "0,1"}, [1]),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x2)", "CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [1, 3]),
        ({"JAX_LOCAL_DEVICE_IDS": "2"}, None),
    ],
)
def test_slurm_tasks_use_every_gpu_of_their_node(join, variables, gpus):
    """An empty list is all the GPUs that the task can see."""
    assert join(SLURM | variables).get("local_device_ids") == gpus


def test_the_devices_are_named(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(device_kind="H100")] * 4)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert launch.describe_devices() == "Devices of process 0 of 2: 4 x H100"
