"""A connection through MPI.

One communicator carries small control messages between progress engines. The others carry tensors'
bytes.
"""

from __future__ import annotations

import marshal
from typing import Any

from aioflow.devices.interface import Array
from aioflow.dist.transports import mpi_init
from aioflow.dist.transports.interface import KEYED, MAX_CONTROL_BYTES, ORDERED, POINT_TO_POINT
from aioflow.dist.transports.local_ranks import LocalRanks
from aioflow.runtime import AioflowError, Placement

_CREATION_TAG = 0x0AF1


class MpiConnection:
    """A `Connection`."""

    piece_bytes = 1 << 20  # so that a piece stays in the cache

    def __init__(self, expected: Placement) -> None:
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
        self._data = [self._control.Dup() for _ in (ORDERED, KEYED, POINT_TO_POINT)]
        self.dead: set[int] = set()  # sending to one of these can crash MPI
        self.tags: int = world.Get_attr(mpi.TAG_UB)
        self.all_complete = mpi.Request.Testall
        self.local_ranks = LocalRanks(world.rank, self._control.allgather)
        # A receive for each rank: with ANY_SOURCE, MPICH on UCX loses a message that comes over the
        # network just as another comes through shared memory.
        self._received = [bytearray(MAX_CONTROL_BYTES) for _ in range(world.size)]
        self._listening = [
            self._control.Recv_init(message, rank, 0) for rank, message in enumerate(self._received)
        ]
        self._any_complete = mpi.Request.Testany
        mpi.Prequest.Startall(self._listening)

    def send(self, traffic: int, data: Array, rank: int, tag: int) -> Any:
        return self._data[traffic].Isend(data, rank, tag)

    def receive(self, traffic: int, data: Array, rank: int, tag: int) -> Any:
        return self._data[traffic].Irecv(data, rank, tag)

    def send_control(self, ranks: tuple[int, ...], message: tuple[Any, ...]) -> list[Any]:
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
        for request in self._listening:
            request.Cancel()
            request.Wait()
            request.Free()
        for communicator in (self._control, *self._data):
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
