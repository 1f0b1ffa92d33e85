"""This process's place among the ranks of a job, as its launcher's variables give it.

Asking MPI would initialise that, which waits for every rank.
"""

from __future__ import annotations

import contextlib
import os
import re
from typing import NamedTuple

from aioflow._platform import usable_cores
from aioflow.runtime.errors import AioflowError

# For each launcher that gives an MPI world: rank, world size, local rank, local size.
_MPI_LAUNCHERS = (
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    ("PMIX_RANK", "SLURM_NTASKS", "SLURM_LOCALID", "MPI_LOCALNRANKS"),
)
# Set by `aioflow run` to the CUDA_VISIBLE_DEVICES that it gives to every rank.
GPUS_OF_ALL_RANKS = "_AIOFLOW_GPUS_OF_ALL_RANKS"
# `aioflow run` sets torchrun's variables too. Its TORCHELASTIC_RUN_ID starts with this.
RUN_ID_PREFIX = "aioflow-"
_SLURM_PORTS = range(20000, 32000)  # below those that Linux gives to outgoing connections


class Placement(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0  # among the ranks on this machine
    local_size: int = 1


def find_placement() -> Placement:
    """Raises if the variables give a job of several ranks, but no place in it."""
    here, processes = placement_or_alone(), _number("WORLD_SIZE", 1)
    if processes > 1 and here.world_size == 1 and _from_mpi_launcher() is None:
        raise AioflowError(
            f"WORLD_SIZE is {processes}, so RANK must be from 0 to {processes - 1}, but it is "
            f"{os.environ.get('RANK') or 'not set'}; unset WORLD_SIZE to run alone"
        )
    return here


def placement_or_alone() -> Placement:
    """`find_placement` for callers that work alone as well: it never raises."""
    return _from_mpi_launcher() or _from_torchrun() or _from_srun() or Placement()


def has_mpi_world() -> bool:
    """Whether the launcher lets the ranks connect through MPI. torchrun and plain srun do not."""
    return _from_mpi_launcher() is not None


def store_address() -> tuple[str, int]:
    """Where rank 0, or its launcher, hosts torch's `TCPStore`.

    That is MASTER_ADDR and MASTER_PORT. srun sets neither, so there the step's first node and a
    port that follows from the step's number stand in.
    """
    host, port = os.environ.get("MASTER_ADDR", ""), _number("MASTER_PORT", 0)
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        # The first of a list such as `rack[1-2]-gpu[07,09],login`.
        host = host or re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).partition(",")[0]
        step = _number("SLURM_JOB_ID", 0) * 100 + _number("SLURM_STEP_ID", 0)
        port = port or _SLURM_PORTS[step % len(_SLURM_PORTS)]
    if not host or not 0 < port < 1 << 16:
        raise AioflowError(
            "the ranks cannot find one another: set MASTER_ADDR to the host of rank 0, and "
            "MASTER_PORT to a port that is free there"
        )
    return host, port


def core_share(local_size: int) -> int:
    """The cores for each of `local_size` ranks on this machine."""
    cores = usable_cores()
    with contextlib.suppress(AttributeError, OSError):
        of_launcher = len(os.sched_getaffinity(os.getppid()))
        # A rank that its launcher has bound to cores has its share already.
        if placement_or_alone().world_size > 1 and of_launcher > len(os.sched_getaffinity(0)):
            return max(min(cores, of_launcher // local_size), 1)
    return max(cores // local_size, 1)


def has_gpus_to_itself() -> bool:
    """Whether the launcher, or a wrapper script, shows each rank only its own GPUs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if visible == os.environ.get(GPUS_OF_ALL_RANKS):
        return False
    return "SLURM_GPUS_PER_TASK" in os.environ or (visible != "" and "," not in visible)


def _from_mpi_launcher() -> Placement | None:
    # Under srun, torchrun's processes inherit the variables of the one task that started them.
    run_id = os.environ.get("TORCHELASTIC_RUN_ID", RUN_ID_PREFIX)
    if not run_id.startswith(RUN_ID_PREFIX) and _number("WORLD_SIZE", 1) > 1:
        return None
    for rank, size, local_rank, local_size in _MPI_LAUNCHERS:
        if _number(rank, -1) >= 0 and _number(size, 0):
            index = _number(local_rank, _number("SLURM_LOCALID", 0))
            here = max(_number(local_size, 0) or _slurm_tasks_here(), index + 1)
            return Placement(_number(rank, 0), _number(size, 1), index, here)
    return None


def _from_torchrun() -> Placement | None:
    """Kubernetes operators set the same variables, though often not the local ones."""
    rank, size = _number("RANK", -1), _number("WORLD_SIZE", 1)
    if size == 1 or not 0 <= rank < size:
        return None
    index = _number("LOCAL_RANK", _number("SLURM_LOCALID", 0))
    here = max(_number("LOCAL_WORLD_SIZE", 0) or _slurm_tasks_here(), index + 1)
    return Placement(rank, size, index, here)


def _from_srun() -> Placement | None:
    rank, size = _number("SLURM_PROCID", -1), _number("SLURM_STEP_NUM_TASKS", 1)
    if size == 1 or not 0 <= rank < size:
        return None
    index = _number("SLURM_LOCALID", 0)
    return Placement(rank, size, index, max(_slurm_tasks_here(), index + 1))


def _slurm_tasks_here() -> int:
    """From a list such as `4(x2),3`, which has an entry for each node."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    node = _number("SLURM_NODEID", 0)
    for tasks, nodes in runs:
        if (node := node - int(nodes or 1)) < 0:
            return int(tasks)
    return 1


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default
