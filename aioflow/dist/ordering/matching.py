"""Matches this rank's collectives with the other ranks': the nth on a channel with their nth.

Each group has a channel for each key, and one for calls without. Headers from one rank arrive in
order, so they need no sequence numbers, and a channel with nothing waiting can be deleted.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from aioflow.dist.call import Call, Header


class Channel:
    def __init__(self) -> None:
        self.calls: deque[Call] = deque()
        self.received: dict[int, deque[Header]] = {}  # by rank; never an empty queue

    def add_header(self, rank: int, header: Header) -> None:
        self.received.setdefault(rank, deque()).append(header)

    def arrived_for(self, call: Call) -> dict[int, Header]:
        index = self.calls.index(call)
        return {rank: each[index] for rank, each in self.received.items() if len(each) > index}

    def is_matched(self) -> bool:
        return bool(self.calls) and len(self.received) == len(self.calls[0].group._peers)

    def pop(self) -> tuple[Call, dict[int, Header]]:
        arrived = {rank: headers.popleft() for rank, headers in self.received.items()}
        self.received = {rank: headers for rank, headers in self.received.items() if headers}
        return self.calls.popleft(), arrived

    def unmatched(self) -> Iterator[tuple[Call, list[int]]]:
        """Each call that has not ended, with the ranks that have yet to arrive at it."""
        counts = {rank: len(headers) for rank, headers in self.received.copy().items()}
        for index, call in enumerate(list(self.calls)):
            if not call.ended:
                yield call, [rank for rank in call.group._peers if counts.get(rank, 0) <= index]
