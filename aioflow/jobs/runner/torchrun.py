"""The variables that torchrun gives a script, so that one written for it runs unchanged.

Unlike torchrun, the launcher hosts no store, which would cost it the import of torch. With
TORCHELASTIC_USE_AGENT_STORE false, `init_process_group` has rank 0 host one.
"""

import os
import uuid
from collections.abc import Callable, Mapping

from aioflow.jobs import ports
from aioflow.jobs.config.errors import ConfigError, Location
from aioflow.jobs.config.schema import JobConfig
from aioflow.runtime import RUN_ID_PREFIX, Placement

__all__ = ["job_variables", "port_variables", "rank_variables", "store_variables"]

# For those that neither the user nor another launcher has set.
_DEFAULTS = {
    "ROLE_NAME": "default",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    "TORCHELASTIC_ERROR_FILE": "",  # none: a rank reports its own traceback
    "TORCHELASTIC_MAX_RESTARTS": "0",
    "TORCHELASTIC_RESTART_COUNT": "0",
    "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGUSR1,SIGUSR2",
}


def job_variables(
    config: JobConfig, host: str = "127.0.0.1", reserve: Callable[[int], int] = ports.reserve
) -> dict[str, str]:
    """Those that all our own ranks share, given rank 0's host. Raises `ConfigError`."""
    # The address that another launcher has left in the environment is that launcher's own.
    inherited: Mapping[str, str] = {} if "TORCHELASTIC_RUN_ID" in os.environ else os.environ
    chosen = {**inherited, **config.env}
    port = _reserve(*_chosen_port(config, chosen), host, reserve)
    variables = store_variables(chosen.get("MASTER_ADDR") or host, port, run=str(uuid.uuid4()))
    if config.max_restarts:
        variables["TORCHELASTIC_MAX_RESTARTS"] = str(config.max_restarts)
        variables["TORCHELASTIC_RESTART_COUNT"] = "0"
    return variables


def port_variables(config: JobConfig, placement: Placement) -> dict[str, str]:
    """MASTER_PORT, if the job names one, for a rank of another launcher. Raises `ConfigError`."""
    port, location = _chosen_port(config, {**os.environ, **config.env})
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        if port and str(port) != (actual := os.environ.get("MASTER_PORT")):
            raise ConfigError(location, f"torchrun listens on port {actual}; give it the port")
    elif port and placement.rank == 0:
        _reserve(port, location, "this host", ports.reserve)
    return {"MASTER_PORT": str(port)} if port else {}


def store_variables(host: str, port: int, run: str | None = None) -> dict[str, str]:
    """Those that have rank 0 host torch's store. By default, its address also names the run."""
    return {
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": f"{RUN_ID_PREFIX}{run or f'{host}-{port}'}",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }


def rank_variables(placement: Placement, host: int = 0, hosts: int = 1) -> dict[str, str]:
    """Those of one rank, which is on host number `host` of `hosts`."""
    numbers = {
        "RANK": placement.rank,
        "WORLD_SIZE": placement.world_size,
        "LOCAL_RANK": placement.local_rank,
        "LOCAL_WORLD_SIZE": placement.local_size,
        "GROUP_RANK": host,
        "GROUP_WORLD_SIZE": hosts,
        "ROLE_RANK": placement.rank,
        "ROLE_WORLD_SIZE": placement.world_size,
    }
    return {name: str(number) for name, number in numbers.items()} | {
        name: os.environ.get(name, default) for name, default in _DEFAULTS.items()
    }


def _chosen_port(config: JobConfig, env: Mapping[str, str]) -> tuple[int, Location]:
    """The port that the user has named, or 0, and where."""
    if config.master_port is not None:
        return config.master_port, config.locations["master_port"]
    location = config.locations["env"] if "MASTER_PORT" in config.env else Location("environment")
    text = env.get("MASTER_PORT") or "0"
    if not (text.isdecimal() and len(text) <= 5 and int(text) < 1 << 16):
        raise ConfigError(location, f"MASTER_PORT must be a port up to 65535, not {text!r}")
    return int(text), location


def _reserve(port: int, location: Location, host: str, reserve: Callable[[int], int]) -> int:
    try:
        return reserve(port)
    except OSError as error:
        cause = f"cannot use port {port} on {host}: {error.strerror}"
        raise ConfigError(location, f"{cause}; name another, or none to get a free one") from None
