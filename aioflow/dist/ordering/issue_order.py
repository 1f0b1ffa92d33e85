"""Makes a rank announce its calls in issue order, even if their inputs become ready out of order.

All collectives without a key share one queue. Each key, and each direction between two ranks, has
its own. Guarded by the session's lock.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from aioflow.dist.call import Call
from aioflow.runtime import RUNNING, Node

UNKEYED_ORDER = ""


class IssueOrder:
    def __init__(self) -> None:
        self.waiting: dict[str, deque[Call]] = {}

    def add(self, call: Call) -> None:
        self.waiting.setdefault(call.route.order, deque()).append(call)

    def take_due(self, order: str) -> list[Call]:
        """The calls at the head of `order` whose inputs are ready."""
        queue, due = self.waiting.get(order), []
        while queue and (queue[0].ready or _never_starts(queue[0])):
            if (call := queue.popleft()).ready:
                due.append(call)
        if not queue:
            self.waiting.pop(order, None)
        return due

    def ahead_of(self, instruction: Node) -> Iterator[Node]:
        """The call just before `instruction` in its queue, for deadlock detection."""
        for queue in self.waiting.values():
            earlier = None
            for call in queue:
                if call.instruction is instruction and earlier is not None:
                    yield earlier
                if not _never_starts(call):
                    earlier = call.instruction


def _never_starts(call: Call) -> bool:
    """Whether its instruction ended without beginning, as when no thread could be started."""
    instruction = call.instruction
    return instruction is None or instruction.state > RUNNING
