"""What a rank does to meet the others: it joins MPI, and completes torchrun's variables."""

import bisect
import contextlib
import importlib
import itertools
import math
import os
import socket
from collections.abc import Sequence

from aioflow import dist
from aioflow.jobs import ports
from aioflow.jobs.config.schema import JobConfig
from aioflow.jobs.runner import torchrun
from aioflow.runtime import AioflowError, Placement, has_mpi_world, store_address

__all__ = ["join"]


def join(placement: Placement, ranks_on_hosts: Sequence[int], config: JobConfig) -> None:
    """`ranks_on_hosts` is empty on one machine, and under another launcher."""
    os.environ.update(torchrun.rank_variables(placement, *_host(placement, ranks_on_hosts)))
    if has_mpi_world():
        dist.rank()  # connects in the background, so the others learn if this rank exits early
    if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
        return
    with contextlib.suppress(AioflowError):  # srun's variables may give an address
        _set_address(*store_address())
        return
    # Under the user's own mpiexec. Not for configs, whose ranks need not wait for one another.
    if has_mpi_world() and config.path is None:
        alone = placement.local_size == placement.world_size
        host = "127.0.0.1" if alone else socket.gethostname()
        address = (host, ports.reserve(0)) if placement.rank == 0 else None
        _set_address(*importlib.import_module("mpi4py.MPI").COMM_WORLD.bcast(address))


def _set_address(host: str, port: int) -> None:
    os.environ.setdefault("MASTER_ADDR", host)
    os.environ.setdefault("MASTER_PORT", str(port))


def _host(placement: Placement, ranks_on_hosts: Sequence[int]) -> tuple[int, int]:
    """The number of this rank's host, and how many there are."""
    if ranks_on_hosts:
        ends = list(itertools.accumulate(ranks_on_hosts))
        return bisect.bisect(ends, placement.rank), len(ends)
    if placement.local_size == placement.world_size:
        return 0, 1
    for names in (("GROUP_RANK", "GROUP_WORLD_SIZE"), ("SLURM_NODEID", "SLURM_STEP_NUM_NODES")):
        host, hosts = (os.environ.get(name, "") for name in names)
        if host.isdecimal() and hosts.isdecimal():
            return int(host), int(hosts)
    size = placement.local_size  # mpiexec fills one host after another
    return placement.rank // size, math.ceil(placement.world_size / size)
