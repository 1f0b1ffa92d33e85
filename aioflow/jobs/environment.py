"""Applies a config's `env`, including the variables that are read only as a process starts."""

import os
import sys
import time

from aioflow.jobs.config import JobConfig

__all__ = ["apply_env"]

# Python, the loader, NumPy and its BLAS have all read theirs before any config can be.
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


def apply_env(config: JobConfig) -> None:
    """Set the variables. If one of them comes too late, run this command again in this process."""
    already_restarted = os.environ.pop(_RESTARTED, None) is not None
    too_late = any(
        name.startswith(_READ_AT_START) and os.environ.get(name) != value
        for name, value in config.env.items()
    )
    os.environ.update(config.env)
    if too_late and not already_restarted and config.path.is_file():  # a pipe reads only once
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, {**os.environ, _RESTARTED: "1"})
    if "TZ" in config.env:
        time.tzset()
