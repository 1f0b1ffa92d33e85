"""What the progress engine needs of a link to the other ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from aioflow.devices.interface import Array
from aioflow.dist.transports.local_ranks import LocalRanks

ORDERED, KEYED, POINT_TO_POINT = range(3)  # kinds of traffic, which MPI keeps apart
ARRIVED, MESSAGE, PROPOSAL, BROKEN, LEAVING, STALLED, FLUSH = range(7)  # control messages
MAX_CONTROL_BYTES = 16 << 10


class Connection(Protocol):
    """Made on a thread of its own, then used by one thread at a time.

    Nothing blocks until the end: a send or a receive gives a request for `all_complete` to test.
    """

    all_complete: Callable[[list[Any]], bool]
    dead: set[int]  # the ranks known to have gone, which are sent nothing more
    local_ranks: LocalRanks
    piece_bytes: int  # how much of a reduction is received and combined at a time
    tags: int  # a tag is below this

    def send(self, traffic: int, data: Array, rank: int, tag: int) -> Any:
        """Start sending flat bytes. Those with the same rank and tag are received in order."""

    def receive(self, traffic: int, data: Array, rank: int, tag: int) -> Any:
        """Start filling flat bytes."""

    def send_control(self, ranks: tuple[int, ...], message: tuple[Any, ...]) -> list[Any]:
        """Start sending, and return the requests. Messages from one rank arrive in order."""

    def receive_control(self) -> tuple[int, tuple[Any, ...]] | None:
        """The next message that has come, and its sender."""

    def finalize(self) -> None:
        """Call only once every rank has said that it is exiting."""

    def abandon(self) -> None:
        """Exit without waiting for any rank."""

    def is_finalized(self) -> bool: ...
