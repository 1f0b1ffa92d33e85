"""What a rank does to meet the others: it joins MPI, and completes torchrun's variables."""

import bisect
import concurrent.futures
import contextlib
import importlib
import itertools
import math
import os
import signal
import socket
from collections.abc import Sequence

from aioflow._platform import reaper
from aioflow.dist.transports import connecting
from aioflow.jobs import ports
from aioflow.jobs.config.schema import JobConfig
from aioflow.jobs.runner import torchrun
from aioflow.runtime import AioflowError, Placement, has_mpi_world, store_address

__all__ = ["join"]

_CONNECT_TIMEOUT = 10.0  # then the job starts all the same, as it may never need MPI


def join(placement: Placement, ranks_on_hosts: Sequence[int], config: JobConfig) -> None:
    """`ranks_on_hosts` is empty on one machine, and under another launcher."""
    os.environ.update(torchrun.rank_variables(placement, *_host(placement, ranks_on_hosts)))
    if has_mpi_world():
        _join_mpi()
    if address := _find_store(placement, config):
        for name, value in torchrun.store_variables(*address).items():
            os.environ.setdefault(name, value)


def _join_mpi() -> None:
    """Now, so that the others learn if this rank exits early.

    As MPI starts, MPICH takes SIGUSR1 and its network library UCX takes SIGHUP. So this waits and
    takes them back, before the job can install handlers for MPI to replace.
    """
    os.environ.setdefault("UCX_DEBUG_SIGNO", "0")  # in case the wait runs out
    if connection := connecting.connect():
        concurrent.futures.wait([connection], _CONNECT_TIMEOUT)
    for number in reaper.USER_SIGNALS:
        signal.signal(number, signal.getsignal(number))


def _find_store(placement: Placement, config: JobConfig) -> tuple[str, int] | None:
    with contextlib.suppress(AioflowError):
        return store_address()
    # Under the user's own mpiexec. A function's ranks need not wait for one another.
    if not (has_mpi_world() and config.is_script):
        return None
    host = "127.0.0.1" if placement.local_size == placement.world_size else socket.gethostname()
    own = (host, ports.reserve(0)) if placement.rank == 0 else None
    host, port = importlib.import_module("mpi4py.MPI").COMM_WORLD.bcast(own)
    return host, port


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
