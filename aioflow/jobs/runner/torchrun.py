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

__all__ = ["job_variables", "rank_variables"]


def job_variables(
    config: JobConfig, host: str = "127.0.0.1", reserve: Callable[[int], int] = ports.reserve
) -> dict[str, str]:
    """Those that all ranks share, given rank 0's host. Raises `ConfigError` for a taken port."""
    # The address that another launcher has left in the environment is that launcher's own.
    inherited: Mapping[str, str] = {} if "TORCHELASTIC_RUN_ID" in os.environ else os.environ
    chosen = {**inherited, **config.env}
    location = config.locations["env"] if "MASTER_PORT" in config.env else Location("environment")
    text = chosen.get("MASTER_PORT") or "0"
    if config.master_port is not None:
        location, text = config.locations["master_port"], str(config.master_port)
    if not (text.isdecimal() and len(text) <= 5 and int(text) < 1 << 16):
        raise ConfigError(location, f"MASTER_PORT must be a port up to 65535, not {text!r}")
    try:
        port = reserve(int(text))
    except OSError as error:
        cause = f"cannot use port {text} on {host}: {error.strerror}"
        raise ConfigError(location, f"{cause}; name no port, and a free one is chosen") from None
    return {
        "MASTER_ADDR": chosen.get("MASTER_ADDR") or host,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": f"{RUN_ID_PREFIX}{uuid.uuid4()}",
        "TORCHELASTIC_MAX_RESTARTS": str(config.max_restarts),
        "TORCHELASTIC_RESTART_COUNT": "0",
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
    defaults = {"ROLE_NAME": "default", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    return {name: str(number) for name, number in numbers.items()} | {
        name: os.environ.get(name, default) for name, default in defaults.items()
    }
