"""This rank's MPI communicators: short notes to any rank, and the bytes of tensors."""

from __future__ import annotations

import marshal
import os
import sys
import threading
from concurrent.futures import Future
from typing import Any

from aioflow._platform import HelperThread
from aioflow.dist.transports import mpi_init
from aioflow.dist.transports.local_ranks import Neighbours
from aioflow.runtime import AioflowError, ForkError, Placement, find_placement, get_options, hooks

ORDERED, KEYED, POINT_TO_POINT = range(3)  # kinds of traffic, each with a communicator
ARRIVED, MESSAGE, PROPOSAL, BROKEN, LEAVING, STALLED, FLUSH = range(7)  # kinds of note

_LONGEST_NOTE = 16 << 10
_CREATION_TAG = 0x0AF1
_OWNER_VARIABLE = "AIOFLOW_RANK_PID"  # children inherit the launcher's variables, not its world


class Connection:
    """Made on a thread of its own, then used by one thread at a time."""

    def __init__(self, expected: Placement) -> None:
        mpi, self._ours = mpi_init.load_mpi()
        world = mpi.COMM_WORLD
        if (world.rank, world.size) != expected[:2]:
            raise AioflowError(
                f"the launcher made this rank {expected.rank} of {expected.world_size}, but MPI "
                f"makes it {world.rank} of {world.size}: they come from different MPI libraries"
            )
        self._mpi = mpi
        # Unlike `Dup`, this cannot be mistaken for a collective of the program's own.
        self._notes = world.Create_group(world.Get_group(), _CREATION_TAG)
        self.data = [self._notes.Dup() for _ in (ORDERED, KEYED, POINT_TO_POINT)]
        self.dead: set[int] = set()  # sending to one of these can crash MPI
        self.tags: int = world.Get_attr(mpi.TAG_UB)
        self.all_complete = mpi.Request.Testall
        self.neighbours = Neighbours(world.rank, self._notes.allgather)
        # One for each rank: with ANY_SOURCE, MPICH on UCX loses a note that comes over the network
        # just as another comes through shared memory.
        self._received = [bytearray(_LONGEST_NOTE) for _ in range(world.size)]
        self._listening = [
            self._notes.Recv_init(note, rank, 0) for rank, note in enumerate(self._received)
        ]
        self._any_complete = mpi.Request.Testany
        mpi.Prequest.Startall(self._listening)

    def post(self, ranks: tuple[int, ...], note: tuple[Any, ...]) -> list[Any]:
        """Start sending `note`; returns the requests. Notes from one rank arrive in order."""
        packed, send = marshal.dumps(note), self._notes.Isend
        return [send(packed, rank, 0) for rank in ranks if rank not in self.dead]

    def next_note(self) -> tuple[int, tuple[Any, ...]] | None:
        rank, arrived = self._any_complete(self._listening)
        if not arrived:
            return None
        note = marshal.loads(self._received[rank])
        self._listening[rank].Start()
        return rank, note

    def finalise(self) -> None:
        """Once every rank has said that it will."""
        for request in self._listening:
            request.Cancel()
            request.Wait()
            request.Free()
        for communicator in (self._notes, *self.data):
            communicator.Free()
        if self._ours:
            self._mpi.Finalize()

    def abandon(self) -> None:
        """Exit without finalising, which would wait for every rank."""
        if not self._ours:
            from mpi4py.run import set_abort_status

            set_abort_status(1)

    def is_finalised(self) -> bool:
        return bool(self._mpi.Is_finalized())


_attempt: Future[Connection] | None = None
_starting = threading.Lock()


def connect() -> Future[Connection] | None:
    """Join the other ranks in the background, once. None if there are none."""
    global _attempt
    if _attempt is None and (place := find_placement()).world_size > 1:
        get_options()  # so that exit tells the others
        with _starting:
            if _attempt is None:
                _attempt = _start(place)
    return _attempt


def attempt() -> Future[Connection] | None:
    return _attempt


def _start(place: Placement) -> Future[Connection]:
    pid = str(os.getpid())
    children = sys.modules.get("multiprocessing")
    if (children and children.parent_process()) or os.environ.setdefault(
        _OWNER_VARIABLE, pid
    ) != pid:
        return _refusal()
    # Or MPICH would spin until the last rank starts. Set here, so that it holds on every rank
    # whichever thread initialises MPI.
    os.environ.setdefault("MPIR_CVAR_INIT_SKIP_PMI_BARRIER", "0")
    return HelperThread(lambda: Connection(place), "aioflow-connect").outcome


def _refusal() -> Future[Connection]:
    refused: Future[Connection] = Future()
    refused.set_exception(ForkError("this process is the child of a rank, and cannot communicate"))
    return refused


def _forget() -> None:
    global _attempt, _starting
    _inherited.append(_attempt)
    _attempt, _starting = _attempt and _refusal(), threading.Lock()


_inherited: list[object] = []  # their destructors would call into the parent's MPI
hooks.forked.append(_forget)
