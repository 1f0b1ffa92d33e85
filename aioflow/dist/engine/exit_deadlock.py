"""Detects that every rank's program has ended while each waits for a call that none will issue.

Otherwise a `recv` left waiting on each rank would hold up their exit for the whole timeout.
"""

from __future__ import annotations

import math
from time import monotonic
from typing import TYPE_CHECKING

from aioflow.dist import groups
from aioflow.dist.transports.interface import STALLED
from aioflow.runtime import FINISHED, WAITING, only_finishing_work, pending_nodes, scheduler

if TYPE_CHECKING:
    from aioflow.dist.engine.progress import ProgressEngine

# In seconds. A stalled rank keeps telling the others so; its last report soon expires.
_STALLED_AFTER = 0.5
_REPEAT_EVERY = 0.1
_EXPIRES_AFTER = 0.4


class ExitDeadlockDetector:
    """Guarded by the engine's mutex."""

    def __init__(self) -> None:
        self._received_at: dict[int, float] = {}  # by rank
        self._progress: tuple[int, int] | None = None
        self._since = self._sent_at = 0.0

    def on_stalled(self, rank: int) -> None:
        self._received_at[rank] = monotonic()

    def check(self, engine: ProgressEngine, now: float) -> bool:
        """Whether all ranks are stalled. While this one is, it also tells the others."""
        progress = (scheduler.issued, len(scheduler.pending)) if _is_stalled(engine) else None
        if progress is None or progress != self._progress:
            self._progress, self._since = progress, now
        if now - self._since < _STALLED_AFTER:
            return False
        if engine.connection is None:
            return groups.world_size() == 1
        others = tuple(groups.world()._peers - engine.membership.departed.keys())
        if now - self._sent_at > _REPEAT_EVERY:
            self._sent_at = now
            engine.notify(others, STALLED)
        return all(now - self._received_at.get(rank, -math.inf) < _EXPIRES_AFTER for rank in others)


def _is_stalled(engine: ProgressEngine) -> bool:
    """Whether nothing will happen on this rank until another issues a call."""
    if engine.in_flight or not only_finishing_work():
        return False
    pending = pending_nodes()
    announced = {call.instruction for call in engine.active}
    return any(each.waiters for each in pending) and all(
        each in announced or each.state in (WAITING, FINISHED) for each in pending
    )
