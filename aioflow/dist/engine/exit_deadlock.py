"""Finds out that every rank's program has ended, and each waits for a call that none will issue.

A `recv` left waiting on each rank would otherwise hold up their exit for the whole timeout.
"""

from __future__ import annotations

import math
from time import monotonic
from typing import TYPE_CHECKING

from aioflow.dist import groups
from aioflow.dist.transports.mpi import STALLED
from aioflow.runtime import FINISHED, WAITING, only_finishing_work, pending_nodes, scheduler

if TYPE_CHECKING:
    from aioflow.dist.engine.progress import Transport

# A rank says that it is stalled once it has been for `_SETTLED` seconds, and keeps saying so.
_SETTLED = 0.5
_REPEAT = 0.1
_BELIEVED = 0.4


class Stalemate:
    """Guarded by the transport's mutex."""

    def __init__(self) -> None:
        self._heard_at: dict[int, float] = {}  # by rank
        self._progress: tuple[int, int] | None = None
        self._since = self._told_at = 0.0

    def hear(self, rank: int) -> None:
        self._heard_at[rank] = monotonic()

    def is_reached(self, transport: Transport, now: float) -> bool:
        """Called at every sweep. It tells the other ranks while this one is stalled."""
        progress = (scheduler.issued, len(scheduler.pending)) if _is_stalled(transport) else None
        if progress is None or progress != self._progress:
            self._progress, self._since = progress, now
        if now - self._since < _SETTLED:
            return False
        if transport.link is None:
            return groups.world_size() == 1
        others = tuple(rank for rank in groups.world()._peers if rank not in transport.roster.gone)
        if now - self._told_at > _REPEAT:
            self._told_at = now
            transport.unsent += transport.link.post(others, (STALLED,))
        return all(now - self._heard_at.get(rank, -math.inf) < _BELIEVED for rank in others)


def _is_stalled(transport: Transport) -> bool:
    """Whether nothing will happen on this rank until another issues a call."""
    if transport.moving or not only_finishing_work():
        return False
    pending = pending_nodes()
    announced = {call.instruction for call in transport.live}
    return any(each.waiters for each in pending) and all(
        each in announced or each.state in (WAITING, FINISHED) for each in pending
    )
