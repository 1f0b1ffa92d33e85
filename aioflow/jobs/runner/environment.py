"""Applies a config's `env`, including the variables that are read only as a process starts."""

import os
import sys
import time
from collections.abc import Mapping

from aioflow.jobs.config.schema import JobConfig
from aioflow.runtime import Placement, core_share

__all__ = ["apply_env", "thread_variables"]

# Python, the dynamic loader, NumPy and its BLAS have all read theirs before any config can be.
_READ_AT_START = (
    "BLIS_",
    "GLIBC_",
    "GOMP_",
    "KMP_",
    "LD_",
    "MALLOC_",
    "MKL_",
    "NPY_",
    "NUMPY_",
    "OMP_",
    "OPENBLAS_",
    "PYTHON",
    "VECLIB_",
)
_RESTARTED = "_AIOFLOW_RESTARTED"


def thread_variables(env: Mapping[str, str], local_size: int) -> dict[str, str]:
    """A rank's share of this machine's cores, for those variables that the user has not set."""
    cores = env.get("AIOFLOW_CORES", "").strip()
    share = cores if cores.isdecimal() else str(core_share(local_size))
    return {name: share for name in ("OMP_NUM_THREADS", "AIOFLOW_CORES") if not env.get(name)}


def apply_env(config: JobConfig, placement: Placement | None) -> None:
    """Set the variables. If one is read only at start-up, `exec` this command again with it set."""
    already_restarted = os.environ.pop(_RESTARTED, None) is not None
    env = dict(config.env)
    if placement is not None:
        env.pop("MASTER_PORT", None)  # the supervisor has set it, perhaps from --master-port
        if placement.world_size > 1:
            env |= thread_variables({**os.environ, **env}, placement.local_size)
    too_late = any(
        name.startswith(_READ_AT_START) and os.environ.get(name) != value
        for name, value in env.items()
    )
    os.environ.update(env)
    can_read_again = config.path is None or config.path.is_file()  # a pipe reads only once
    if too_late and not already_restarted and can_read_again:
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, {**os.environ, _RESTARTED: "1"})
    if "TZ" in config.env:
        time.tzset()
