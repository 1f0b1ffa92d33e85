"""One order of NCCL launches that all ranks share, whatever the groups and keys.

NCCL hangs if ranks launch in different orders. This is Skeen's total-order multicast: once all
ranks have reached a call, each proposes a timestamp from its own logical clock, and the call gets
the greatest. A rank launches calls in timestamp order, as soon as no undecided call could come
earlier. There is no coordinator, and a late rank delays only the calls that it has not reached.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")
CallId = tuple[int, int]  # the same on every rank: the group's first rank, and its serial


class LaunchOrder(Generic[Item]):
    def __init__(self) -> None:
        self._clock = 0
        self._proposals: dict[CallId, dict[Hashable, int]] = {}
        self._undecided: dict[CallId, tuple[Item, int]] = {}  # (item, number of proposers)

    def propose(self, call_id: CallId, item: Item, proposers: int) -> int:
        """Returns this rank's timestamp, which the others must pass to `add_proposal`."""
        self._clock += 1
        self._undecided[call_id] = item, proposers
        self.add_proposal(call_id, None, self._clock)
        return self._clock

    def add_proposal(self, call_id: CallId, proposer: Hashable, time: int) -> None:
        self._proposals.setdefault(call_id, {})[proposer] = time
        self._clock = max(self._clock, time)

    def has_proposal(self, call_id: CallId) -> bool:
        return call_id in self._proposals

    def withdraw(self, call_id: CallId) -> None:
        self._undecided.pop(call_id, None)
        self._proposals.pop(call_id, None)

    def due(self) -> Iterator[Item]:
        """Removes and yields the calls that may be launched now, in order."""
        while self._undecided:
            # An undecided timestamp can only rise, so it holds back only calls with later ones.
            call_id = min(
                self._undecided, key=lambda each: (max(self._proposals[each].values()), each)
            )
            item, proposers = self._undecided[call_id]
            if len(self._proposals[call_id]) < proposers:
                return
            self.withdraw(call_id)
            yield item
