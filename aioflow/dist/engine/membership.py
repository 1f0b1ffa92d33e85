"""Which ranks have left and which groups are broken, and so which calls can never complete."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from aioflow.dist.call import Call
from aioflow.runtime import CollectiveError


class Departure(NamedTuple):
    how: str
    orderly: bool  # whether it first finished all that it had issued


EXITED = Departure("exited without issuing it", orderly=True)
FAILED = Departure("is exiting after a failure", orderly=False)
DIED = Departure("was killed or crashed", orderly=False)


class Membership:
    """Guarded by the engine's mutex."""

    def __init__(self) -> None:
        self.departed: dict[int, Departure] = {}
        # By group: the reason, and the ranks at fault. A group breaks when some ranks give up a
        # call that others may still begin, since its later calls could then be matched wrongly.
        self.broken: dict[str, tuple[str, tuple[int, ...]]] = {}
        # The same, once this rank has given up on all the others.
        self.unreachable: tuple[str, tuple[int, ...]] | None = None

    def error_for(self, call: Call, awaited: Collection[int]) -> CollectiveError | None:
        """The error if `call` can never end. It has yet to hear from the `awaited` ranks."""
        if cause := self.unreachable or self.broken.get(call.group._id):
            reason, ranks = cause
            return CollectiveError(f"{call.title} failed: {reason}", ranks)
        lost = {
            rank: departure.how
            for rank, departure in self.departed.items()
            if rank in call.group._peers and (rank in awaited or not departure.orderly)
        }
        if not lost:
            return None
        # Name only the worst kind of departure, which probably caused the others.
        worst = next(each.how for each in (DIED, FAILED, EXITED) if each.how in lost.values())
        causes = {rank: how for rank, how in lost.items() if how == worst}
        reasons = "; ".join(f"rank {rank} {how}" for rank, how in causes.items())
        return CollectiveError(f"{call.title} failed: {reasons}", tuple(causes))
