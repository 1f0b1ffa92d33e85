"""Matches this rank's collectives with the other ranks': the nth on a channel with the nth.

Notes from one rank arrive in order, so nothing is numbered and a key that is done leaves no trace.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from aioflow.dist.call import Call, Header


class Channel:
    def __init__(self) -> None:
        self.calls: deque[Call] = deque()
        self.heard: dict[int, deque[Header]] = {}  # by rank; never an empty queue

    def hear(self, rank: int, header: Header) -> None:
        self.heard.setdefault(rank, deque()).append(header)

    def arrived_for(self, call: Call) -> dict[int, Header]:
        index = self.calls.index(call)
        return {rank: each[index] for rank, each in self.heard.items() if len(each) > index}

    def is_met(self) -> bool:
        return bool(self.calls) and len(self.heard) == len(self.calls[0].group._peers)

    def pop(self) -> tuple[Call, dict[int, Header]]:
        arrived = {rank: headers.popleft() for rank, headers in self.heard.items()}
        self.heard = {rank: headers for rank, headers in self.heard.items() if headers}
        return self.calls.popleft(), arrived

    def unmet(self) -> Iterator[tuple[Call, list[int]]]:
        """Each call that has not ended, with the ranks that have yet to arrive at it."""
        counts = {rank: len(headers) for rank, headers in self.heard.copy().items()}
        for index, call in enumerate(list(self.calls)):
            if not call.ended:
                yield call, [rank for rank in call.group._peers if counts.get(rank, 0) <= index]
