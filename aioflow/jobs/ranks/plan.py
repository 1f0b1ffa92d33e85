"""Whether a job needs a supervisor, and the command and variables that start its ranks."""

import importlib.util
import json
import os
import socket
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from aioflow._platform import reaper
from aioflow.jobs.config.errors import ConfigError, Location
from aioflow.jobs.config.schema import JobConfig
from aioflow.jobs.ranks import mpiexec
from aioflow.jobs.ranks.nesting import LAUNCHER_PREFIXES
from aioflow.jobs.request import Request
from aioflow.jobs.runner import torchrun
from aioflow.jobs.runner.environment import thread_variables
from aioflow.runtime import GPUS_OF_ALL_RANKS, AioflowError, find_placement, has_mpi_world

__all__ = ["Plan", "make_plan"]

_MAX_LOCAL_RANKS = 1024  # more is a typing mistake, which would exhaust the machine
_ARGUMENT_BYTES = 100_000  # Linux takes at most 128 KiB in one argument


@dataclass(frozen=True)
class Plan:
    launcher: list[str]  # mpiexec and its options, if the ranks are started through it
    program: list[str]  # the reaper, with the rank's command
    env: dict[str, str]
    ranks: range  # those that this process supervises
    world_size: int
    direct: bool  # the program runs one rank, which shares this process's stdin

    @property
    def command(self) -> list[str]:
        return [*self.launcher, *self.program]


def make_plan(config: JobConfig, request: Request, *, bars: bool) -> Plan | None:
    """None for a job that runs in this process. Raises `ConfigError`."""
    try:
        placement = find_placement()
    except AioflowError as error:
        raise ConfigError(Location("environment"), str(error)) from None
    location = config.locations.get("ranks", Location(str(config.path or "command line")))
    env = {"PYTHONUNBUFFERED": "1", **os.environ, **config.env}
    launcher: list[str] = []
    mode, ranks, size = reaper.DIRECT, range(config.ranks), config.ranks
    if placement.world_size > 1:
        ranks, size = range(placement.rank, placement.rank + 1), placement.world_size
        _check_fits_world(config, size)
        if has_mpi_world():
            _require_mpi4py(size, location)
        env |= thread_variables(env, placement.local_size)
        env |= torchrun.port_variables(config, placement)
    elif size > 1 or config.hosts:
        env = {name: env[name] for name in env if not name.startswith(LAUNCHER_PREFIXES)}
        env[GPUS_OF_ALL_RANKS] = env.get("CUDA_VISIBLE_DEVICES", "")
        if config.hosts:
            launcher, variables = _plan_on_hosts(config, env, location)
            mode = reaper.ON_HOSTS
        else:
            launcher, variables = _plan_here(config, env, location)
            mode = reaper.THROUGH_MPIEXEC if launcher else reaper.LOCAL
        env |= variables
    elif config.log_dir is not None or config.max_restarts or config.given_grace is not None:
        env |= torchrun.job_variables(config)
    else:
        return None
    _check_files(request)

    settings = json.dumps(
        {
            "path": request.path and _portable(request.path),
            "entry": request.entry and _portable(request.entry),
            "argv": request.argv and [_portable(each) for each in request.argv],
            "overrides": list(request.overrides),
            "trace": request.trace and str(request.trace),
            "bars": bars,
            "grace": config.given_grace,
            "direct": mode == reaper.DIRECT,
            "ranks_on_hosts": list(config.hosts.values()),
            "launched_at": time.time(),
        }
    )
    program = [sys.executable, "-I", "-S", reaper.__file__, mode]
    program += [sys.executable, "-P", "-m", "aioflow.jobs.ranks.rank_main"]
    program += [
        settings[at : at + _ARGUMENT_BYTES] for at in range(0, len(settings), _ARGUMENT_BYTES)
    ]
    return Plan(launcher, program, env, ranks, size, direct=mode == reaper.DIRECT)


def _portable(text: str | os.PathLike[str]) -> str:
    """A character for each byte, so that the bytes arrive whatever the other host's locale."""
    return os.fsencode(text).decode("latin-1")


def _plan_here(
    config: JobConfig, env: Mapping[str, str], location: Location
) -> tuple[list[str], dict[str, str]]:
    """The launcher of ranks on this machine, and the variables to add."""
    size = config.ranks
    if size > _MAX_LOCAL_RANKS:
        cause = f"one machine runs at most {_MAX_LOCAL_RANKS} ranks, not {size}; name its hosts"
        raise ConfigError(location, cause)
    # The threads are set now, so that no rank must restart to set them.
    variables = torchrun.job_variables(config) | thread_variables(env, size)
    # Only without mpi4py: with it, a rank that mpiexec has not started would think itself alone.
    if not _is_installed("mpi4py") and (config.path is None or _is_installed("torch")):
        return [], variables | {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    found = mpiexec.find(location)
    _require_mpi4py(size, location)
    return mpiexec.command(found, size, {}), variables


def _plan_on_hosts(
    config: JobConfig, env: Mapping[str, str], location: Location
) -> tuple[list[str], dict[str, str]]:
    found, first = mpiexec.find(location), next(iter(config.hosts))
    _require_mpi4py(config.ranks, location)
    has_remote = not all(map(_is_loopback, config.hosts))
    address = socket.gethostname() if _is_loopback(first) and has_remote else first
    variables = torchrun.job_variables(
        config, address, partial(mpiexec.free_port, found, first, env)
    )
    return mpiexec.command(found, config.ranks, config.hosts), variables


def _is_loopback(host: str) -> bool:
    return host == "localhost" or host.startswith("127.")


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _require_mpi4py(size: int, location: Location) -> None:
    if size > 1 and not _is_installed("mpi4py"):
        raise ConfigError(location, f"{size} ranks need mpi4py; {mpiexec.INSTALL}")


def _check_fits_world(config: JobConfig, size: int) -> None:
    """Under the user's own launcher, `ranks` must match it. A config's `ranks: 1` is ignored."""
    if config.max_restarts:
        cause = "only the launcher that has started the ranks can restart them"
        raise ConfigError(config.locations["max_restarts"], f"{cause}; pass --max-restarts 0")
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


def _check_files(request: Request) -> None:
    if request.path is not None and not _can_be_reopened(request.path):
        cause = "each rank reads the config itself, so it must be a file and not a pipe"
        raise ConfigError(Location(str(request.path)), cause)
    if request.trace is not None and request.trace.exists() and not _can_be_reopened(request.trace):
        raise ConfigError(Location("--trace"), f"for ranks, {request.trace} must be a regular file")


def _can_be_reopened(path: os.PathLike[str]) -> bool:
    of_this_process = os.path.abspath(path).startswith(("/dev/fd/", "/dev/std", "/proc/self/"))
    return os.path.isfile(path) and not of_this_process
