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


class Placement(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0  # among the ranks on this machine
    local_size: int = 1


def find_placement() -> Placement:
    """Raises under a launcher that starts several ranks but gives them no MPI world."""
    here = _from_mpi_launcher()
    processes = _number("WORLD_SIZE", 1)
    # Under srun, torchrun's processes inherit the variables of the one task that started them.
    if processes > 1 and (here is None or "TORCHELASTIC_RUN_ID" in os.environ):
        raise AioflowError(
            f"WORLD_SIZE is {processes}, but this launcher (torchrun?) gives no MPI "
            "world, so each rank would run alone; start the job with `aioflow run --ranks N`, "
            "mpiexec or `srun --mpi=pmi2`"
        )
    if here is None and (tasks := _number("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise AioflowError(
            f"srun started {tasks} tasks but gave them no MPI world, so each would run alone; "
            "use `srun --mpi=pmi2`, or unset SLURM_STEP_NUM_TASKS if they are separate jobs"
        )
    return here or Placement()


def mpi_placement() -> Placement:
    """`find_placement` for callers that work alone as well: it never raises."""
    return _from_mpi_launcher() or Placement()


def core_share(local_size: int) -> int:
    """The cores for each of `local_size` ranks on this machine."""
    cores = usable_cores()
    with contextlib.suppress(AttributeError, OSError):
        of_launcher = len(os.sched_getaffinity(os.getppid()))
        # A rank that its launcher has bound to cores has its share already.
        if mpi_placement().world_size > 1 and of_launcher > len(os.sched_getaffinity(0)):
            return max(min(cores, of_launcher // local_size), 1)
    return max(cores // local_size, 1)


def has_gpus_to_itself() -> bool:
    """Whether the launcher, or a wrapper script, shows each rank only its own GPUs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if visible == os.environ.get(GPUS_OF_ALL_RANKS):
        return False
    return "SLURM_GPUS_PER_TASK" in os.environ or (visible != "" and "," not in visible)


def _from_mpi_launcher() -> Placement | None:
    for rank, size, local_rank, local_size in _MPI_LAUNCHERS:
        if _number(rank, -1) >= 0 and _number(size, 0):
            index = _number(local_rank, _number("SLURM_LOCALID", 0))
            here = max(_number(local_size, 0) or _slurm_tasks_here(), index + 1)
            return Placement(_number(rank, 0), _number(size, 1), index, here)
    return None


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
