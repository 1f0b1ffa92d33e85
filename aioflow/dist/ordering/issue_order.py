"""The order in which this rank announces its calls: issue order, whenever their inputs are ready.

All collectives without a key share one order. Each key, and each direction between two ranks, has
its own. Guarded by the session's lock.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from aioflow.dist.call import Call
from aioflow.runtime import RUNNING, Node

TRANSPORT_ORDER = ""


class Orders:
    def __init__(self) -> None:
        self.waiting: dict[str, deque[Call]] = {}

    def add(self, call: Call) -> None:
        self.waiting.setdefault(call.order, deque()).append(call)

    def take_due(self, order: str) -> list[Call]:
        """The calls at the head of `order` whose inputs are ready."""
        queue, due = self.waiting.get(order), []
        while queue and (queue[0].ready or _is_void(queue[0])):
            if (call := queue.popleft()).ready:
                due.append(call)
        if not queue:
            self.waiting.pop(order, None)
        return due

    def ahead_of(self, instruction: Node) -> Iterator[Node]:
        for queue in self.waiting.values():
            earlier = None
            for call in queue:
                if call.instruction is instruction and earlier is not None:
                    yield earlier
                if not _is_void(call):
                    earlier = call.instruction


def _is_void(call: Call) -> bool:
    """Whether it will never begin: it got no thread."""
    instruction = call.instruction
    return instruction is None or instruction.state > RUNNING
