"""Which ranks have gone and which groups are out of step, and the calls that this dooms."""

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


class Roster:
    def __init__(self) -> None:
        self.gone: dict[int, Departure] = {}
        # By group: the reason, and the ranks at fault. Some ranks have given up a call that others
        # may still begin, so none of its later calls can be trusted to meet the right one.
        self.broken: dict[str, tuple[str, tuple[int, ...]]] = {}
        # The same, once this rank has given up on all the others.
        self.unreachable: tuple[str, tuple[int, ...]] | None = None

    def doom(self, call: Call, awaited: Collection[int]) -> CollectiveError | None:
        """The error if `call` can never end. It has yet to hear from the `awaited` ranks."""
        if verdict := self.unreachable or self.broken.get(call.group._id):
            reason, ranks = verdict
            return CollectiveError(f"{call.title} failed: {reason}", ranks)
        lost = {
            rank: departure.how
            for rank, departure in self.gone.items()
            if rank in call.group._peers and (rank in awaited or not departure.orderly)
        }
        if not lost:
            return None
        # The worst end is the likely cause of the others.
        worst = next(each.how for each in (DIED, FAILED, EXITED) if each.how in lost.values())
        causes = {rank: how for rank, how in lost.items() if how == worst}
        reasons = "; ".join(f"rank {rank} {how}" for rank, how in causes.items())
        return CollectiveError(f"{call.title} failed: {reasons}", tuple(causes))
