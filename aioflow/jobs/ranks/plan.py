"""Whether a job needs a supervisor, and the command and variables that start its ranks."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass

from aioflow._platform import reaper
from aioflow.jobs.config import hosts
from aioflow.jobs.config.errors import ConfigError, Location
from aioflow.jobs.config.schema import JobConfig
from aioflow.jobs.request import Request
from aioflow.jobs.runner.environment import thread_variables
from aioflow.runtime import GPUS_OF_ALL_RANKS, AioflowError, find_placement, has_mpi_world

__all__ = ["Plan", "make_plan"]

_INSTALL = "install aioflow with the `mpi` extra, or `pip install mpi4py mpich`"
# Set by a launcher that started this one process. Our own ranks must not inherit them.
_LAUNCHER_PREFIXES = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "MPI_LOCAL", "TORCHELASTIC_")


@dataclass(frozen=True)
class Plan:
    command: list[str]
    env: dict[str, str]
    ranks: range  # those that this process supervises
    world_size: int
    direct: bool  # the command is the reaper of the one rank, with no mpiexec between


def make_plan(config: JobConfig, request: Request, *, bars: bool) -> Plan | None:
    """None for a job that runs in this process. Raises `ConfigError`."""
    try:
        placement = find_placement()
    except AioflowError as error:
        raise ConfigError(Location("environment"), str(error)) from None
    location = config.locations.get("ranks", Location(str(config.path)))
    env = {"PYTHONUNBUFFERED": "1", **os.environ, **config.env}
    if placement.world_size > 1:
        _check_fits_world(config, placement.world_size)
        env |= thread_variables(env, placement.local_size)
        mpiexec, ranks, size = [], range(placement.rank, placement.rank + 1), placement.world_size
    elif config.ranks > 1 or config.hosts:
        env = {name: env[name] for name in env if not name.startswith(_LAUNCHER_PREFIXES)}
        env[GPUS_OF_ALL_RANKS] = env.get("CUDA_VISIBLE_DEVICES", "")
        mpiexec = [_find_mpiexec(location), "-disable-auto-cleanup", "-n", str(config.ranks)]
        if config.hosts:
            mpiexec += ["-hosts", hosts.for_mpiexec(config.hosts)]
        else:  # with no hosts named, mpiexec would use a batch system's whole allocation
            mpiexec += ["-launcher", "fork", "-hosts", "localhost", "-localhost", "localhost"]
            env |= thread_variables(env, config.ranks)  # so that no rank must restart to set them
        ranks, size = range(config.ranks), config.ranks
    elif config.log_dir is not None:
        mpiexec, ranks, size = [], range(1), 1
    else:
        return None
    if (mpiexec or has_mpi_world()) and size > 1 and importlib.util.find_spec("mpi4py") is None:
        raise ConfigError(location, f"{size} ranks need mpi4py; {_INSTALL}")
    _check_files(request)

    settings = {
        "path": str(request.path),
        "overrides": list(request.overrides),
        "trace": request.trace and str(request.trace),
        "bars": bars,
        "direct": not mpiexec,
        "launched_at": time.time(),
    }
    mode = reaper.THROUGH_MPIEXEC if mpiexec else reaper.DIRECT
    command = [*mpiexec, sys.executable, "-I", "-S", reaper.__file__, mode]
    command += [sys.executable, "-P", "-m", "aioflow.jobs.ranks.rank_main", json.dumps(settings)]
    return Plan(command, env, ranks, size, direct=not mpiexec)


def _check_fits_world(config: JobConfig, size: int) -> None:
    """Under the user's own launcher, `ranks` must match it. A config's `ranks: 1` is ignored."""
    location = config.locations.get("ranks")
    if (
        location is None
        or config.ranks == size
        or (config.ranks == 1 and location.line is not None)
    ):
        return
    raise ConfigError(
        location,
        f"ranks is {config.ranks}, but the launcher has started {size}; pass --ranks {size}",
    )


def _find_mpiexec(location: Location) -> str:
    beside_python = os.path.dirname(sys.executable)
    found = shutil.which("mpiexec", path=os.pathsep.join([beside_python, *os.get_exec_path()]))
    if found is None:
        raise ConfigError(location, f"ranks are started by mpiexec, and there is none; {_INSTALL}")
    try:
        version = subprocess.run([found, "--version"], capture_output=True, check=False).stdout
    except OSError as error:
        raise ConfigError(location, f"cannot run {found}: {error.strerror}") from None
    if b"HYDRA" not in version:
        cause = f"{found} is not MPICH's; use it as `mpiexec -n N aioflow run ...`, or {_INSTALL}"
        raise ConfigError(location, cause)
    return found


def _check_files(request: Request) -> None:
    if not _can_be_reopened(request.path):
        cause = "each rank reads the config itself, so it must be a file and not a pipe"
        raise ConfigError(Location(str(request.path)), cause)
    if request.trace is not None and request.trace.exists() and not _can_be_reopened(request.trace):
        raise ConfigError(Location("--trace"), f"for ranks, {request.trace} must be a regular file")


def _can_be_reopened(path: os.PathLike[str]) -> bool:
    of_this_process = os.path.abspath(path).startswith(("/dev/fd/", "/dev/std", "/proc/self/"))
    return os.path.isfile(path) and not of_this_process
