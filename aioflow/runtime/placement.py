"""This process's place among the ranks of a job, as its launcher's variables give it.

Asking MPI would initialise that, which waits for every rank.
"""

from __future__ import annotations

import os
from typing import NamedTuple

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
    ("PMIX_RANK", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
)


class Placement(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0  # among the ranks on this machine
    local_size: int = 1


def find() -> Placement:
    """Raises under a launcher that starts several ranks but gives them no MPI world."""
    for rank, size, local_rank, local_size in _MPI_LAUNCHERS:
        if _number(rank, -1) >= 0 and _number(size, 0):
            return Placement(
                _number(rank, 0), _number(size, 1), _number(local_rank, 0), _number(local_size, 1)
            )
    if _number("WORLD_SIZE", 1) > 1:
        raise AioflowError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but this launcher (torchrun?) gives no MPI "
            "world, so each rank would run alone; start the job with `aioflow run --ranks N`, "
            "mpiexec or `srun --mpi=pmi2`"
        )
    return Placement()


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default
