"""Lets an `aioflow run` that one of our ranks has started be a job of its own.

It inherits the rank's variables, which look like those of a launcher that has started it.
"""

import contextlib
import json
import os
import stat

__all__ = ["LAUNCHER_PREFIXES", "forget_enclosing_job", "mark_rank"]

# Set by a launcher that started this one process. Our own ranks must not inherit them.
LAUNCHER_PREFIXES = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "MPI_LOCAL", "TORCHELASTIC_")

_MARK = "_AIOFLOW_ENCLOSING_RANK"
_OF_A_RANK = {
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "SLURM_PROCID", "AIOFLOW_RANK_PID"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "HYDI_CONTROL_FD", _MARK),
}
# A launcher between the rank and this process gives one of these a new value.
_OF_A_LAUNCH = ("RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "SLURM_STEP_ID")


def mark_rank() -> None:
    os.environ[_MARK] = json.dumps(_launch())


def forget_enclosing_job() -> None:
    """Remove the variables of a rank from the environment, if they are only inherited."""
    if _MARK in os.environ and _launch().items() <= json.loads(os.environ[_MARK]).items():
        for name in list(os.environ):
            if name in _OF_A_RANK or name.startswith(LAUNCHER_PREFIXES):
                del os.environ[name]


def _launch() -> dict[str, str]:
    """What tells this process's launch from another."""
    launch = {name: os.environ[name] for name in _OF_A_LAUNCH if name in os.environ}
    # Two runs of MPICH's mpiexec may set equal variables, but each has its own socket.
    with contextlib.suppress(KeyError, ValueError, OSError):
        if stat.S_ISSOCK((status := os.fstat(int(os.environ["PMI_FD"]))).st_mode):
            launch["socket"] = str(status.st_ino)
    return launch
