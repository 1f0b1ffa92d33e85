"""Holds back work whose result would only wait in memory for a slow consumer.

A loop issues its producers long before their results exist, so pausing the issuer is too late.
While the queue holds too much, a ready producer is set aside if all its consumers are behind older
work anyway. That work may be waiting for the producer in a way that nothing declares, so
`execution/standstill.py` releases producers when nothing moves.
"""

from __future__ import annotations

from collections import deque
from heapq import heappop, heappush
from typing import Any, Final

from aioflow.runtime.core.node import FETCH, KERNEL, RETIRED, TINY, USER, WAITING, Node
from aioflow.runtime.core.run_queue import RunQueue

_SEARCH_STEPS: Final = 32


class HeldProducers:
    """`READY` nodes that are kept out of their queues. Callers must queue any that it returns."""

    def __init__(self, outbox: deque[Any]) -> None:
        self.nodes: set[Node] = set()
        self.on_change: Any = None  # put in the outbox when `nodes` becomes or stops being empty
        self.exempt_through = 0  # no producer up to this number is held again
        self._outbox = outbox
        # Heaps of (root, number, node), by the queue whose backlog they wait for. May be stale.
        self._behind: dict[RunQueue, list[Any]] = {}
        self._of_stream: dict[RunQueue, list[Any]] = {}  # heaps of (number, node), by own queue

    def hold(self, ready: Node) -> bool:
        """Hold `ready` back if its result would only wait; returns whether it did."""
        queue = ready.queue
        if ready.number <= max(self.exempt_through, queue.exempt_through):
            return False
        blocker = blocker_of(ready)
        if blocker is None or (blocker.queue is queue and not queue.pooled):
            return False
        if not queue.pooled:
            heappush(self._of_stream.setdefault(queue, []), (ready.number, ready))
        if not self.nodes:
            self._changed()
        self.nodes.add(ready)
        heappush(self._behind.setdefault(blocker.queue, []), (ready.root, ready.number, ready))
        return True

    def older_than(self, taken: Node) -> list[Node]:
        """Those that must start first, since a stream starts its work in the order of issue."""
        found: list[Node] = []
        heap = None if taken.kind == FETCH else self._of_stream.get(taken.queue)
        while heap and heap[0][0] < taken.number:
            oldest: Node = heappop(heap)[1]
            if self.discard(oldest):
                taken.queue.exempt_through = max(taken.queue.exempt_through, oldest.number)
                found.append(oldest)
        return found

    def due(self, short_of_memory: bool, most: int) -> list[Node]:
        """The oldest for each slow queue, if there is room now or that queue has caught up."""
        found: list[Node] = []
        for heap in list(self._behind.values()):
            enough = len(found) + most
            while heap and len(found) < enough:
                oldest: Node = heap[0][2]
                if oldest in self.nodes and short_of_memory and blocker_of(oldest) is not None:
                    break
                heappop(heap)
                if self.discard(oldest):
                    found.append(oldest)
        return found

    def feeding(self, wanted: Node) -> list[Node]:
        """Release the held nodes that `wanted` depends on, as far as a short search finds them."""
        near, at = [wanted], 0
        while at < len(near) and at < _SEARCH_STEPS:
            near += [each for each in near[at].predecessors or () if _is_producer(each)]
            at += 1
        return [each for each in near if self.discard(each)]

    def discard(self, node: Node) -> bool:
        if node not in self.nodes:
            return False
        self.nodes.remove(node)
        if not self.nodes:
            self.clear()
            self._changed()
        return True

    def clear(self) -> None:
        self.nodes, self._behind, self._of_stream = set(), {}, {}

    def _changed(self) -> None:
        if self.on_change is not None:
            self._outbox.append(self.on_change)


def blocker_of(producer: Node) -> Node | None:
    """Older work that a consumer of `producer` is behind, if each of them is behind some."""
    blocker: Node | None = None
    stack, steps = [producer], 0
    while stack:
        node = stack.pop()
        if node.waiters or not node.successors or not _is_producer(node):
            return None
        for consumer in node.successors:
            steps += 1
            if steps > _SEARCH_STEPS:
                return None
            if consumer.state != RETIRED:
                older = _backlog_before(consumer, producer)
                if older is None:
                    stack.append(consumer)  # it may be a stage on the way to the slow one
                else:
                    blocker = older
    return blocker


def _is_producer(node: Node) -> bool:
    """A function that only returns something, or an op whose results only queued work can reach."""
    if (node.kind != KERNEL and node.kind != TINY) or not node.writes:
        return node.kind == USER and not node.writes
    for record in node.writes:
        weight = record.weight
        if weight is None or not weight.orphaned or weight.nbytes:
            return False
    return True


def _backlog_before(consumer: Node, producer: Node) -> Node | None:
    """Work that has yet to start, goes before `consumer` and cannot depend on `producer`."""
    queue = consumer.queue
    if not queue.pooled and queue.ready and queue.goes_first(consumer, 0):
        return queue.first()
    before = consumer.predecessors
    if before is not None and len(before) <= _SEARCH_STEPS:
        for earlier in before:
            if earlier.state == WAITING and earlier.root < producer.root:
                return earlier
    return None
