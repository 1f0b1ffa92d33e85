"""Which worker runs which ready node, and when one more is woken or added."""

from __future__ import annotations

from collections import Counter, deque
from typing import Any, Final

from aioflow.runtime.core.node import FETCH, READY, RUNNING, TINY, Node
from aioflow.runtime.core.producers import HeldProducers
from aioflow.runtime.core.run_queue import RunQueue, Worker
from aioflow.runtime.errors import ThreadLimitError

# A worker follows a chain of dependent nodes, for its warm cache, until the chain is this many
# issue numbers ahead of the oldest ready node.
_CHAIN_LEAD: Final = 256


class WorkerPool:
    """All workers of all queues. To wake one, it puts the worker in the outbox."""

    def __init__(self, outbox: deque[Any]) -> None:
        self.outbox = outbox
        self.cores = 1
        self.max_threads = 1
        self.workers: dict[int, Worker] = {}  # by slot, until the thread ends
        self.awake = 0
        self.held = HeldProducers(outbox)
        self.drives_devices = False  # whether any worker has ever had a launcher

    def push(self, ready: Node, finisher: Worker | None) -> None:
        """Queue `ready`. A `finisher` of its queue takes one successor itself, with no wake-up."""
        ready.state = READY
        queue = ready.queue
        if finisher is not None and finisher.queue is queue and finisher.successor is None:
            finisher.successor = ready
        elif len(queue.idle) == len(queue.workers) > 0 and queue.idle[-1].started:
            queue.idle[-1].successor = ready  # with all idle, nothing is queued before it
            self._wake(queue.idle.pop())
        else:
            queue.enqueue(ready)
            if ready.kind == FETCH and (finisher is None or finisher.queue is not queue):
                self.wake_one(queue, 1)  # a finished value must not wait for unrelated work
            elif ready.kind != TINY or not _will_take_soon(queue, finisher):
                self.wake_one(queue, 0)

    def promote(self, node: Node, priority: float) -> bool:
        """Make `node` that urgent; False if it is already. Its old entry is skipped later."""
        if priority >= node.priority:
            return False
        node.priority = priority
        if node.state == READY and node.queue.new_worker is not None:
            self.held.discard(node)
            self.push(node, None)
        return True

    def wake_one(self, queue: RunQueue, beyond_cores: int) -> None:
        """Put one more worker to work, if that keeps within the cores."""
        if queue.pooled and queue.active() >= self.cores + beyond_cores:
            return
        if not queue.idle and queue.pooled and self.has_room():
            self.add_worker(queue)
        if queue.idle:
            self._wake(queue.idle.pop())  # the last to fall idle, so a chain keeps its thread

    def take(self, worker: Worker, short_of_memory: bool) -> Node | None:
        """The next node for `worker`. With None it is idle, or has been woken again."""
        queue, chosen = worker.queue, worker.successor
        worker.successor = None
        if chosen is not None and not self._is_queued(chosen, queue):
            chosen = None
        surplus = queue.pooled and queue.active() > self.cores
        lead = _CHAIN_LEAD if queue.pooled else 0
        if (
            chosen is not None
            and chosen.kind != FETCH
            and queue.ready
            and queue.goes_first(chosen, lead)
        ):
            self.push(chosen, None)
            chosen = None
        while True:
            if chosen is None:
                if not queue.ready or worker.dismissed or (surplus and queue.first().kind != FETCH):
                    break
                chosen = queue.dequeue()
            if self._is_queued(chosen, queue) and not (short_of_memory and self.held.hold(chosen)):
                if self.held.nodes and (older := self.held.older_than(chosen)):
                    for node in [*older, chosen]:
                        queue.enqueue(node)
                    chosen = None
                    continue
                chosen.state = RUNNING
                worker.current = chosen
                if queue.ready and chosen.kind != TINY and queue.pooled:
                    self.wake_one(queue, 0)  # tiny ops may have been left for this worker
                return chosen
            chosen = None
        worker.current = None
        if queue.subtasks and not surplus and not worker.dismissed:
            self.outbox.append(worker)
        else:
            self._sleep(worker)
            if not worker.dismissed:
                queue.idle.append(worker)
        return None

    def pause(self, worker: Worker) -> None:
        """`worker` takes nothing now, to give its loop a turn, and is woken again."""
        if worker.successor is not None:
            worker.queue.enqueue(worker.successor)
        worker.current = worker.successor = None
        self.outbox.append(worker)

    def block(self, worker: Worker, target: Node | None) -> None:
        """`worker` waits inside its node, so its queue may use another."""
        worker.blocked_on = target
        worker.queue.blocked += 1
        if worker.queue.ready:
            self.wake_one(worker.queue, 0)

    def unblock(self, worker: Worker) -> None:
        worker.blocked_on = None
        worker.queue.blocked -= 1

    def add_worker(self, queue: RunQueue) -> None:
        assert queue.new_worker is not None
        slot = 0
        while slot in self.workers:
            slot += 1
        worker = self.workers[slot] = queue.new_worker(queue, slot)
        self.drives_devices = self.drives_devices or worker.launcher is not None
        queue.workers.append(worker)
        queue.idle.append(worker)
        self.outbox.append(worker.start)

    def dismiss_if_unused(self, queue: RunQueue) -> None:
        """End the workers unless work is pending. The next node adds one again."""
        if not queue.pending:
            for worker in queue.workers:
                worker.dismissed = True
                self.outbox.append(worker)
            queue.workers, queue.idle = [], []
            queue.drop_ready()

    def remove(self, worker: Worker) -> None:
        """Its thread has ended, or could not start."""
        self._sleep(worker)
        if self.workers.get(worker.slot) is worker:
            del self.workers[worker.slot]
        queue = worker.queue
        queue.workers = [each for each in queue.workers if each is not worker]
        queue.idle = [each for each in queue.idle if each is not worker]

    def launchers(self) -> list[Any]:
        workers = list(self.workers.values())
        return [each.launcher for each in workers if each.launcher is not None]

    def thread_count(self) -> int:
        """A device's worker has two threads: the second awaits the device."""
        return len(self.workers) + (len(self.launchers()) if self.drives_devices else 0)

    def has_room(self) -> bool:
        return self.thread_count() < self.max_threads

    def no_room_for(self, queue: RunQueue) -> ThreadLimitError:
        counts = Counter([worker.queue.describe() for worker in self.workers.values()])
        owners = "\n".join([f"  {times} x {owner}" for owner, times in counts.most_common()])
        return ThreadLimitError(
            f"stream {queue.name!r} needs a thread, but all {self.max_threads} are taken "
            f"(max_threads); close or drop some streams, or raise the limit. Held by:\n{owners}"
        )

    def _is_queued(self, node: Node, queue: RunQueue) -> bool:
        """False for an entry whose node has since been cancelled, taken, moved or held."""
        held = self.held.nodes
        return node.state == READY and node.queue is queue and not (held and node in held)

    def _wake(self, worker: Worker) -> None:
        worker.awake = True
        self.awake += 1
        self.outbox.append(worker)

    def _sleep(self, worker: Worker) -> None:
        if worker.awake:
            worker.awake = False
            self.awake -= 1


def _will_take_soon(queue: RunQueue, finisher: Worker | None) -> bool:
    """Whether a worker will soon look for work. Tiny ops hold the GIL, so one thread is best."""
    for worker in queue.workers:
        current = worker.current
        if worker is finisher or (current is not None and current.kind == TINY):
            return True
    return False
