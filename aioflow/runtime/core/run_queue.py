"""A queue of ready nodes, and the scheduler's view of the threads that serve it.

A named stream is a queue with one worker. Work with no stream named goes to a pooled queue, with a
worker per core, and gets its worker only when it is ready, so a slow node strands nothing.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from math import inf
from typing import Any, Final

from aioflow.runtime.callsite import format_line
from aioflow.runtime.core.node import FETCH, Node

next_queue_number: Final = itertools.count().__next__


class Worker:
    """The scheduler's state for one thread. Subclasses in `runtime/execution` run the thread."""

    def __init__(self, queue: RunQueue, slot: int) -> None:
        self.queue = queue
        self.slot = slot
        self.launcher: Any = None if queue.new_launcher is None else queue.new_launcher()
        self.current: Node | None = None
        self.successor: Node | None = None  # its next node, which bypasses the queue
        self.blocked_on: Node | None = None
        self.awake = False
        self.started = False  # whether its thread has come up
        self.dismissed = False

    def start(self) -> None:
        """Called from the outbox, once."""

    def wake(self) -> None:
        """Called for its entry in the outbox. It must run no interpreted code when compiled."""


class RunQueue:
    """While it has pending work it has a worker, so exit never needs to start a thread."""

    def __init__(
        self,
        name: str,
        callsite: list[Any] | None,
        new_worker: Callable[[RunQueue, int], Worker] | None,
        pooled: bool = False,
        new_launcher: Callable[[], Any] | None = None,
        follows_launches: bool = True,
        owner: str = "stream",
    ) -> None:
        """The session's own queues have no `callsite`. A device's have a `new_launcher`, and their
        work is ready when its predecessors are launched, unless `follows_launches` is off."""
        self.name = name
        self.number: int = next_queue_number()
        self.named = callsite is not None
        self.callsite: list[Any] = callsite or []
        self.new_worker = new_worker  # None if something else runs its nodes
        self.pooled = pooled
        self.new_launcher = new_launcher
        self.follows_launches = follows_launches and new_launcher is not None
        self.owner = owner  # what `aioflow inspect` says that its threads are for
        self.poller: Any = None
        self.closing = False
        self.exempt_through = 0  # no producer up to this number is held back again
        self.pending = 0
        self.completed = 0  # this and the next are only reported, so they go without the lock
        self.busy_seconds = 0.0
        self.ready = 0  # entries in the two below; some may be for nodes that have moved on
        self.in_order: deque[Node] = deque()  # most become ready in the order of issue
        self.out_of_order: list[Any] = []  # a heap of (priority, number, node)
        self._last_in_order = 0
        self.subtasks: deque[Callable[[], None]] = deque()  # to run before the next node
        self.workers: list[Worker] = []
        self.idle: list[Worker] = []
        self.blocked = 0  # workers that wait for other nodes

    @property
    def launcher(self) -> Any:
        """Of a device's queue, while it has a worker."""
        workers = self.workers
        return workers[0].launcher if workers else None

    def enqueue(self, ready: Node) -> None:
        """Fetches first, then by priority, then the oldest."""
        self.ready += 1
        if ready.kind == FETCH:
            heappush(self.out_of_order, (-inf, -ready.number, ready))
        elif ready.priority == 0.0 and ready.number > self._last_in_order:
            self._last_in_order = ready.number
            self.in_order.append(ready)
        else:
            heappush(self.out_of_order, (ready.priority, ready.number, ready))

    def goes_first(self, other: Node, lead: int) -> bool:
        """Whether a queued node goes before `other`, even if that may be `lead` numbers ahead."""
        first = self.first()
        if first.kind == FETCH or first.priority < other.priority:
            return True
        return first.priority == other.priority and first.number + lead < other.number

    def first(self) -> Node:
        node: Node = self.out_of_order[0][2] if self._heap_is_first() else self.in_order[0]
        return node

    def dequeue(self) -> Node:
        node: Node = (
            heappop(self.out_of_order)[2] if self._heap_is_first() else self.in_order.popleft()
        )
        self.ready -= 1
        return node

    def drop_ready(self) -> None:
        self.ready, self.in_order, self.out_of_order = 0, deque(), []

    def active(self) -> int:
        return len(self.workers) - len(self.idle) - self.blocked

    def describe(self) -> str:
        made = f"made at {format_line(self.callsite)}" if self.named else "of the session"
        return f"stream {self.name!r} {made}"

    def clear(self) -> None:
        """Forget all work and workers, as a forked child must."""
        self.pending = self.completed = self.blocked = self.exempt_through = 0
        self.busy_seconds = 0.0
        self.workers, self.idle, self._last_in_order = [], [], 0
        self.drop_ready()
        self.subtasks = deque()

    def _heap_is_first(self) -> bool:
        heap = self.out_of_order
        if len(heap) == 0 or len(heap) == self.ready:
            return len(heap) > 0
        priority: float = heap[0][0]
        return priority < 0.0 or (priority == 0.0 and heap[0][1] < self.in_order[0].number)
