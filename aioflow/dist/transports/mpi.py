"""This rank's MPI communicators, and the once-only attempt to set them up.

One carries small control messages between progress engines. The others carry tensors' bytes.
"""

from __future__ import annotations

import marshal
import os
import sys
import threading
from concurrent.futures import Future
from typing import Any

from aioflow._platform import HelperThread
from aioflow.dist.transports import mpi_init
from aioflow.dist.transports.local_ranks import LocalRanks
from aioflow.runtime import (
    AioflowError,
    ForkError,
    Placement,
    find_placement,
    get_options,
    has_mpi_world,
    hooks,
)

ORDERED, KEYED, POINT_TO_POINT = range(3)  # kinds of traffic, each with a communicator
ARRIVED, MESSAGE, PROPOSAL, BROKEN, LEAVING, STALLED, FLUSH = range(7)  # control messages

_MAX_CONTROL_BYTES = 16 << 10
_CREATION_TAG = 0x0AF1
# Tells a rank from its children, which inherit the launcher's variables too.
_OWNER_VARIABLE = "AIOFLOW_RANK_PID"


class Connection:
    """Made on a thread of its own, then used by one thread at a time."""

    def __init__(self, expected: Placement) -> None:
        if not has_mpi_world():
            raise AioflowError("this launcher (torchrun?) gives no MPI world; use `aioflow run`")
        mpi, self._must_finalize = mpi_init.load_mpi()
        world = mpi.COMM_WORLD
        if (world.rank, world.size) != expected[:2]:
            raise AioflowError(
                f"the launcher made this rank {expected.rank} of {expected.world_size}, but MPI "
                f"makes it {world.rank} of {world.size}: they come from different MPI libraries"
            )
        self._mpi = mpi
        # Unlike `Dup`, this cannot be mistaken for a collective of the program's own.
        self._control = world.Create_group(world.Get_group(), _CREATION_TAG)
        self.data = [self._control.Dup() for _ in (ORDERED, KEYED, POINT_TO_POINT)]
        self.dead: set[int] = set()  # sending to one of these can crash MPI
        self.tags: int = world.Get_attr(mpi.TAG_UB)
        self.all_complete = mpi.Request.Testall
        self.local_ranks = LocalRanks(world.rank, self._control.allgather)
        # A receive for each rank: with ANY_SOURCE, MPICH on UCX loses a message that comes over the
        # network just as another comes through shared memory.
        self._received = [bytearray(_MAX_CONTROL_BYTES) for _ in range(world.size)]
        self._listening = [
            self._control.Recv_init(message, rank, 0) for rank, message in enumerate(self._received)
        ]
        self._any_complete = mpi.Request.Testany
        mpi.Prequest.Startall(self._listening)

    def send_control(self, ranks: tuple[int, ...], message: tuple[Any, ...]) -> list[Any]:
        """Start sending, and return the requests. Messages from one rank arrive in order."""
        packed, send = marshal.dumps(message), self._control.Isend
        return [send(packed, rank, 0) for rank in ranks if rank not in self.dead]

    def receive_control(self) -> tuple[int, tuple[Any, ...]] | None:
        rank, arrived = self._any_complete(self._listening)
        if not arrived:
            return None
        message = marshal.loads(self._received[rank])
        self._listening[rank].Start()
        return rank, message

    def finalize(self) -> None:
        """Call only once every rank has said that it is exiting."""
        for request in self._listening:
            request.Cancel()
            request.Wait()
            request.Free()
        for communicator in (self._control, *self.data):
            communicator.Free()
        if self._must_finalize:
            self._mpi.Finalize()

    def abandon(self) -> None:
        """Exit without finalizing, which would wait for every rank."""
        if not self._must_finalize:
            from mpi4py.run import set_abort_status

            set_abort_status(1)

    def is_finalized(self) -> bool:
        return bool(self._mpi.Is_finalized())


_attempt: Future[Connection] | None = None
_starting = threading.Lock()  # guards setting `_attempt`


def connect() -> Future[Connection] | None:
    """Join the other ranks in the background, once. None if there are none."""
    global _attempt
    if _attempt is None and (place := find_placement()).world_size > 1:
        get_options()  # starts the session, whose exit hook tells the other ranks
        with _starting:
            if _attempt is None:
                _attempt = _start(place)
    return _attempt


def attempt() -> Future[Connection] | None:
    return _attempt


def _start(place: Placement) -> Future[Connection]:
    pid = str(os.getpid())
    multiprocessing = sys.modules.get("multiprocessing")
    is_child = multiprocessing is not None and multiprocessing.parent_process() is not None
    if is_child or os.environ.setdefault(_OWNER_VARIABLE, pid) != pid:
        return _refused_in_child()
    # Without this MPICH spins until the last rank starts. Set here, so that it holds on every rank
    # whichever thread initialises MPI.
    os.environ.setdefault("MPIR_CVAR_INIT_SKIP_PMI_BARRIER", "0")
    return HelperThread(lambda: Connection(place), "aioflow-connect").outcome


def _refused_in_child() -> Future[Connection]:
    refused: Future[Connection] = Future()
    refused.set_exception(ForkError("this process is the child of a rank, and cannot communicate"))
    return refused


def _after_fork() -> None:
    global _attempt, _starting
    _inherited.append(_attempt)
    _attempt, _starting = _attempt and _refused_in_child(), threading.Lock()


_inherited: list[object] = []  # their destructors would call into the parent's MPI
hooks.forked.append(_after_fork)
