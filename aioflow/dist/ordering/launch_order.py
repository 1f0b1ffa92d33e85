"""One launch order for NCCL that all ranks share, whatever the groups and keys (Skeen's algorithm).

Once a call's ranks have all arrived, each proposes a time from its own counter, and the latest is
the call's. A rank launches calls by time, as soon as none that is undecided could come earlier.
No rank coordinates, and a late rank delays only the calls that it has yet to arrive at.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")
Ticket = tuple[int, int]  # a call's name on every rank: its first rank, and that rank's serial


class Agreement(Generic[Item]):
    def __init__(self) -> None:
        self._clock = 0
        self._proposals: dict[Ticket, dict[Hashable, int]] = {}
        self._open: dict[Ticket, tuple[Item, int]] = {}  # with how many must propose

    def propose(self, ticket: Ticket, item: Item, proposers: int) -> int:
        """This rank's proposal, which the others must `hear`."""
        self._clock += 1
        self._open[ticket] = item, proposers
        self.hear(ticket, None, self._clock)
        return self._clock

    def hear(self, ticket: Ticket, proposer: Hashable, time: int) -> None:
        self._proposals.setdefault(ticket, {})[proposer] = time
        self._clock = max(self._clock, time)

    def has_heard_of(self, ticket: Ticket) -> bool:
        return ticket in self._proposals

    def withdraw(self, ticket: Ticket) -> None:
        self._open.pop(ticket, None)
        self._proposals.pop(ticket, None)

    def due(self) -> Iterator[Item]:
        while self._open:
            # An undecided call's time can only rise, so it holds back those that are later.
            ticket = min(self._open, key=lambda each: (max(self._proposals[each].values()), each))
            item, proposers = self._open[ticket]
            if len(self._proposals[ticket]) < proposers:
                return
            self.withdraw(ticket)
            yield item
