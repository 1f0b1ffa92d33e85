"""What waits for what, and what is released when something ends."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from aioflow.runtime.core import invariants, nesting, ownership
from aioflow.runtime.core.failure import Failure
from aioflow.runtime.core.node import (
    COLLECTIVE,
    FETCH,
    FINISHED,
    LAUNCHED,
    READY,
    RETIRED,
    RUNNING,
    WAITING,
    Node,
    unretired,
)
from aioflow.runtime.core.pool import WorkerPool
from aioflow.runtime.core.record import Record
from aioflow.runtime.core.run_queue import RunQueue, Worker


class Scheduler:
    """Each public method is one step, after which `validate` passes."""

    def __init__(self) -> None:
        self.outbox: deque[Any] = deque()  # workers to wake, and functions to call
        self.pool = WorkerPool(self.outbox)
        self.pending: dict[Node, None] = {}  # in the order of issue
        self.issued = 0
        self.unseen: dict[Failure, None] = {}
        self.held_bytes = 0  # kept alive by pending nodes alone
        self.high_water_bytes = 0
        self.low_water = 0
        self.low_water_bytes = 0
        self.relief_waiters: dict[Callable[[], object], None] = {}  # told at the low-water marks
        self._has_priorities = False  # until some node has one, none needs passing on
        self._retiring: list[Node] = []  # a stack, not recursion: cancelled chains are long

    def link(self, new: Node, claim: bool) -> None:
        """Give `new` its place in the order. If this raises, nothing has changed.

        With `claim`, a node that is ready at once is `claimed`, for the caller to finish.
        """
        queue, reads, writes = new.queue, new.reads, new.writes
        if new.parent is not None:
            nesting.place(new)
        if not queue.workers and queue.new_worker is not None:
            if not self.pool.has_room():
                new.nest = None
                raise self.pool.no_room_for(queue)
            self.pool.add_worker(queue)
        if (nest := new.nest) is not None:
            reads, writes = nest.reads, nest.writes
            nesting.hold_ancestors(new, nest)
        self.issued += 1
        new.number = self.issued
        new.root = new.root or self.issued
        new.state = WAITING
        self.pending[new] = None
        queue.pending += 1
        self._enter_records(new, reads, writes)
        for source in new.inputs:
            if source.state != RETIRED:
                new.follow(source)
            if source.done and source.result is not None:
                self._count_result(new, source.result)
        if new.owner is not None:
            ownership.adopt(new)
        if new.cancelling:
            self.cancel(new)
        elif new.predecessors is None:
            if claim:
                new.state, new.claimed = RUNNING, True
            else:
                self.pool.push(new, None)
        elif self.pool.drives_devices or new.kind == FETCH:
            self._look_at_predecessors(new, new.predecessors)
        if new.priority != 0.0 or self._has_priorities:
            self._has_priorities = True
            if new.kind != FETCH or new.parent is not None:  # a mere `await` has no priority
                self._pass_on_priority(new)
        if self.pool.held.nodes:
            self.want(new)

    def promote(self, wanted: Node, priority: float) -> None:
        """Work of that `priority` has begun to wait for `wanted`."""
        if self.pool.promote(wanted, priority):
            self._pass_on_priority(wanted)

    def want(self, wanted: Node) -> None:
        """Reconsider the held producers that `wanted`, which is new or awaited, depends on."""
        for producer in self.pool.held.feeding(wanted):
            self.pool.push(producer, None)

    def take(self, worker: Worker) -> Node | None:
        taken = self.pool.take(worker, self.held_bytes > self.high_water_bytes)
        if self.pool.held.nodes:  # that may have been the last of a backlog
            self._resume_producers()
        return taken

    def finish(self, ran: Node, value: Any, failure: Failure | None, worker: Worker | None) -> None:
        """Record the outcome. `worker`, if given, calls `take` next, so it needs no waking."""
        ran.value = value
        ran.state = FINISHED
        self.settle(ran, failure)
        if ran.result is not None:
            for later in ran.successors or ():
                if later.state == WAITING and ran in later.inputs:
                    self._count_result(later, ran.result)
        if not ran.has_nested_work():
            self._retire(ran, worker)
            self._retire_released(worker)

    def launch(self, ran: Node, value: Any, failure: Failure | None, worker: Worker | None) -> None:
        """`finish` for a device's queue: `complete` follows, once the device has caught up."""
        launcher = ran.queue.launcher
        ran.value = value
        ran.state = LAUNCHED
        launcher.launches += 1
        launcher.in_flight[ran] = launcher.launches
        if failure is not None:  # it stays in flight, for what it launched before it failed
            ran.failure = failure
            _spoil(ran, failure)
        awaited = ran.waiters is not None
        for later in ran.successors or ():
            self._follow_launches(later, worker)
            awaited = awaited or not _can_follow(later, ran)
        if awaited or (len(self.relief_waiters) > 0 and _ends_a_batch(ran, worker)):
            launcher.hurry(ran)
        launcher.launched(ran)

    def complete(self, launcher: Any, through: int, fault: Failure | None) -> None:
        """Retire the first `through` launches, which the device has completed or lost."""
        in_flight: dict[Node, int] = launcher.in_flight
        for ran in [each for each, number in in_flight.items() if number <= through]:
            del in_flight[ran]
            if fault is not None:
                _spoil(ran, fault)
            self.settle(ran, ran.failure or fault)
            if ran.has_nested_work():
                ran.state = FINISHED
            else:
                self._retire(ran, None)
                self._retire_released(None)

    def move(self, started: Node, queue: RunQueue) -> None:
        """Have another queue run what is left of a running node."""
        if not queue.workers:
            self.pool.add_worker(queue)
        started.queue.pending -= 1
        started.queue = queue
        queue.pending += 1
        self.pool.push(started, None)

    def hold_behind(self, running: Node, neighbours: list[Node]) -> None:
        """Keep `neighbours` pending, so their inputs stay unchanged, until `running` ends."""
        for node in neighbours:
            node.absorbed = True
            if node.state == READY:
                node.follow(running)
                node.state = WAITING

    def cancel(self, target: Node) -> None:
        if target.kind == COLLECTIVE:  # its scope hands it to the session instead
            if target.owner is not None:
                target.owner.pending.pop(target, None)
            target.owner = None
            return
        if target.state == RUNNING:
            if not target.cancelling and target.stop is not None:
                self.outbox.append(target.stop)
        elif WAITING <= target.state <= READY:
            self.abort(target, Failure(self, target, None))
        target.cancelling = True

    def abort(self, target: Node, failure: Failure) -> None:
        """End a node that has not started. It stays in the graph only if ordering needs it."""
        target.state = FINISHED
        self.settle(target, failure)
        target.drop_call()
        self.pool.held.discard(target)
        before = target.predecessors
        if target.has_nested_work() or (before and (target.absorbed or target.kind == COLLECTIVE)):
            self._fail_fetches(target, failure)
        elif before and _stands_between(target, before):
            self._fail_fetches(target, failure)
            self._keep_only_writes(target, before)
        else:
            self._withdraw(target)
            self._retire_released(None)
            for earlier in before or ():
                if target.kind == FETCH and _is_download(earlier):  # it was for this fetch alone
                    self.cancel(earlier)

    def refuse(self, new: Node, failure: Failure) -> None:
        """End a node that could not be linked, when nobody is left to raise that to."""
        _spoil(new, failure)
        new.state = RETIRED
        self.settle(new, failure)

    def settle(self, ended: Node, failure: Failure | None) -> None:
        """Publish the outcome and tell those who wait for it."""
        ended.failure = failure
        ended.context = None
        ended.done = True
        if ended.stop is not None:  # a task that still awaits its turn
            self.outbox.append(ended.stop)
        if ended.waiters is not None:
            self.outbox.extend(ended.waiters)
        ended.stop = ended.waiters = ended.on_wait = None

    def recount(self, record: Record) -> None:
        """Bring a record's share of `held_bytes` up to date."""
        weight = record.weight
        if weight is not None:
            queued = record.writer is not None or bool(record.readers)
            owed = weight.nbytes if queued and weight.orphaned else 0
            self.held_bytes += owed - weight.counted
            weight.counted = owed

    def relieve(self) -> None:
        """Let throttled issuers go on, if the queue is down to its low-water marks."""
        if len(self.pending) <= self.low_water and self.held_bytes <= self.low_water_bytes:
            self.outbox.extend(self.relief_waiters)
            self.relief_waiters = {}

    def validate(self) -> None:
        """Raise `AssertionError` if an invariant is broken. It looks at every node."""
        invariants.validate(self)

    def _pass_on_priority(self, urgent: Node) -> None:
        """All that `urgent` waits for becomes as urgent."""
        stack = [urgent]
        while stack:
            node = stack.pop()
            before = list(node.predecessors or ())
            if node.nest is not None:
                before.extend(node.nest.children)
            if node.awaits is not None:
                before.append(node.awaits)
            for earlier in before:
                if self.pool.promote(earlier, urgent.priority):
                    stack.append(earlier)

    def _enter_records(
        self, new: Node, reads: tuple[Record, ...], writes: tuple[Record, ...]
    ) -> None:
        """A reader waits for the last writer; a writer also for the readers since."""
        for record in reads:
            if record.writer is not None:
                new.follow(record.writer)
        for record in writes:
            if record.writer is not None and record.writer is not new:
                new.follow(record.writer)
            if record.readers is not None:
                for reader in record.readers:
                    new.follow(reader)
            record.writer, record.readers = new, None
        for record in reads:
            if record.writer is not new:
                if record.readers is None:
                    record.readers = {new}
                else:
                    record.readers.add(new)
            if record.weight is not None:
                self.recount(record)

    def _count_result(self, consumer: Node, result: Record) -> None:
        """Make `consumer` a reader of `result`, which is then in `held_bytes` until it retires."""
        if result.weight is not None:  # so that one alone, such as a model, holds nobody up
            result.weight.nbytes = min(result.weight.nbytes, self.low_water_bytes)
        consumer.reads += (result,)
        if consumer.nest is not None:
            consumer.nest.reads += (result,)
        self._enter_records(consumer, (result,), ())

    def _leave_records(self, old: Node) -> None:
        reads, writes = old.reads, old.writes
        if old.failure is not None and old.state != LAUNCHED:  # a launch has spoilt them already
            _spoil(old, old.failure)
        if (nest := old.nest) is not None:
            reads, writes = nest.reads, nest.writes
            for holder in nest.holders:
                siblings = nesting.nest_of(holder).children
                siblings.discard(old)
                if not siblings and holder.state == FINISHED:
                    self._retiring.append(holder)
        for record in writes:
            if record.writer is old:
                record.writer = None
            if record.weight is not None:
                self.recount(record)
        for record in reads:
            if record.readers is not None:
                record.readers.discard(old)
            if record.weight is not None:
                self.recount(record)

    def _retire(self, old: Node, worker: Worker | None) -> None:
        """Take `old` out of the order and release its successors."""
        self._leave_records(old)
        if old.successors is not None:
            for later in old.successors:
                self._release(later, old, worker)
        queue = old.queue
        if old in self.pending:  # in a forked child, the node that forked is not
            del self.pending[old]
            queue.pending -= 1
        if queue.closing:
            self.pool.dismiss_if_unused(queue)
        if self.relief_waiters:
            self.relieve()
        if self.pool.held.nodes:
            self._resume_producers()
        if old.owner is not None:
            old.owner.pending.pop(old, None)
        old.parent = unretired(old.parent)
        old.state = RETIRED
        old.reads = old.writes = old.inputs = ()
        old.successors = old.predecessors = old.nest = old.owner = None

    def _resume_producers(self) -> None:
        short_of_memory = self.held_bytes > self.high_water_bytes
        for producer in self.pool.held.due(short_of_memory, self.pool.cores):
            self.pool.push(producer, None)

    def _withdraw(self, ended: Node) -> None:
        """Retire a node ahead of its predecessors."""
        before = ended.predecessors
        self._retire(ended, None)
        for earlier in before or ():
            earlier.note_departure()

    def _keep_only_writes(self, ended: Node, before: set[Node]) -> None:
        """Let go of its inputs, and take over the places of cancelled writers just ahead of it."""
        if ended.nest is not None:
            return
        for record in ended.reads:
            if record.readers is not None and record not in ended.writes:
                record.readers.discard(ended)
                self.recount(record)
        ended.reads, ended.inputs = ended.writes, ()
        for earlier in [each for each in before if _only_keeps_place_for(each, ended)]:
            for oldest in earlier.predecessors or ():
                ended.follow(oldest)
            earlier.writes = ()  # `ended` spoils them, once those before have finished with them
            self._withdraw(earlier)

    def _release(self, later: Node, old: Node, worker: Worker | None) -> None:
        """Remove the edge from `old` to `later`, which may then be ready or able to retire."""
        before = later.predecessors
        if before is None:  # the device completed it before `old` was seen to end
            return
        if len(before) > 1:
            before.discard(old)
            self._follow_launches(later, worker)
            return
        later.predecessors = None
        if later.state == WAITING:
            self.pool.push(later, worker)
        elif later.state == FINISHED and not later.has_nested_work():
            self._retiring.append(later)

    def _retire_released(self, worker: Worker | None) -> None:
        while self._retiring:
            released = self._retiring.pop()
            if released.state != RETIRED:
                self._retire(released, worker)

    def _look_at_predecessors(self, new: Node, predecessors: set[Node]) -> None:
        for earlier in predecessors:
            if new.kind == FETCH and earlier.failure is not None:
                self._fail_fetches(earlier, earlier.failure)
            elif earlier.state == LAUNCHED and not _can_follow(new, earlier):
                self.outbox.append(partial(earlier.queue.launcher.hurry, earlier))
        self._follow_launches(new, None)

    def _follow_launches(self, later: Node, worker: Worker | None) -> None:
        """Make device work ready as soon as all its predecessors are launched."""
        if later.state == WAITING and later.queue.follows_launches:
            for earlier in later.predecessors or ():
                if not _can_follow(later, earlier):
                    return
            self.pool.push(later, worker)

    def _fail_fetches(self, writer: Node, failure: Failure) -> None:
        """Whoever awaits what `writer` should have written need not wait for its predecessors."""
        for later in writer.successors or ():
            if later.kind == FETCH and later.state == WAITING and _is_spoilt_by(writer, later):
                later.state = FINISHED
                self.settle(later, failure)
                later.drop_call()
                self._fail_fetches(later, failure)  # from a device, a fetch has two steps
                if not later.writes or _is_download(later):
                    self._withdraw(later)
                    self._retire_released(None)


def _ends_a_batch(ran: Node, worker: Worker | None) -> bool:
    """Awaiting a launch costs more than making it, so a run of small ones is awaited as one."""
    if worker is None or (worker.successor is None and ran.queue.ready == 0):
        return True
    for record in ran.writes:
        if record.weight is not None:
            return True
    launches: int = ran.queue.launcher.launches
    return launches % 128 == 0


def _can_follow(later: Node, earlier: Node) -> bool:
    """Whether the device can order the two, so that `later` need not await completion."""
    return (
        earlier.state == LAUNCHED and later.queue.follows_launches and not earlier.has_nested_work()
    )


def _stands_between(ended: Node, before: set[Node]) -> bool:
    """Whether later users of what it writes wait for earlier ones only by way of it."""
    for record in ended.writes:
        for earlier in before:
            if record in earlier.writes or record in earlier.reads:
                return True
    return False


def _only_keeps_place_for(earlier: Node, later: Node) -> bool:
    """Whether `earlier` was aborted, and is still in the graph only to order `later`."""
    if earlier.state != FINISHED or earlier.nest is not None or earlier.predecessors is None:
        return False
    if earlier.absorbed or earlier.kind == COLLECTIVE or earlier.successors is None:
        return False
    alone = len(earlier.successors) - earlier.departed == 1
    return alone and set(earlier.writes).issubset(later.writes)


def _is_spoilt_by(writer: Node, fetch: Node) -> bool:
    return fetch.reads[0] in writer.writes and not fetch.reads[0].is_persistent()


def _is_download(node: Node) -> bool:
    """The first step of a fetch from a device, which writes a buffer of its own."""
    return node.kind == FETCH and len(node.writes) == 1 and node.writes[0] not in node.reads


def _spoil(failed: Node, failure: Failure) -> None:
    for record in failed.writes:
        record.spoil(failed, failure)
