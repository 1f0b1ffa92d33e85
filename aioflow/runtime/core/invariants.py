"""What holds between any two steps of the scheduler. Tests check it through `validate()`."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from aioflow.runtime.core.node import FINISHED, LAUNCHED, NEW, READY, RETIRED, WAITING, Node
from aioflow.runtime.core.pool import WorkerPool
from aioflow.runtime.core.record import Record
from aioflow.runtime.core.run_queue import RunQueue

if TYPE_CHECKING:
    from aioflow.runtime.core.scheduler import Scheduler


def validate(scheduler: Scheduler) -> None:
    pending = scheduler.pending
    numbers = [node.number for node in pending]
    assert numbers == sorted(set(numbers)), "nodes are pending in the order of issue"
    for node in pending:
        _check_node(node, pending)
    records = {record for node in pending for part in _records(node) for record in part}
    for record in records:
        users = [*(record.readers or ()), *([record.writer] if record.writer else [])]
        assert all(user in pending for user in users), "records name pending nodes only"
    counted = sum(record.weight.counted for record in records if record.weight is not None)
    assert scheduler.held_bytes == counted, "held bytes are those of pending nodes' records"
    held = scheduler.pool.held.nodes
    assert all(node.state == READY for node in held), "held producers are ready"
    counts = Counter(node.queue for node in pending)
    for queue in {*counts, *(worker.queue for worker in scheduler.pool.workers.values())}:
        assert queue.pending == counts[queue], f"{queue.name} counts its pending nodes"
        _check_queue(queue, [node for node in pending if node.queue is queue and node not in held])
    _check_pool(scheduler.pool)


def _check_node(node: Node, pending: dict[Node, None]) -> None:
    name, before = node.name, node.predecessors or set()
    assert NEW < node.state < RETIRED, f"{name} is in the order"
    assert node.predecessors is None or before, f"{name} has no empty set of predecessors"
    for earlier in before:
        assert earlier in pending and node in (earlier.successors or ()), f"{name}: edges pair up"
    for later in node.successors or ():
        assert later.state == RETIRED or node in (later.predecessors or ()), (
            f"{name}: edges pair up"
        )
    if node.state == WAITING:
        assert before and not node.done, f"{name} waits for something"
    elif node.state == FINISHED:
        assert node.done and (before or node.has_nested_work()), f"{name} is held back"
    elif not node.queue.follows_launches:
        assert not before, f"{name} starts only after its predecessors"
    if node.state == LAUNCHED:
        assert node in node.queue.launcher.in_flight, f"{name} is in flight"
    assert node.owner is None or node in node.owner.pending, f"{name} is known to its scope"
    assert not (node.done and node.waiters), f"{name} has told its waiters"


def _check_queue(queue: RunQueue, nodes: list[Node]) -> None:
    assert queue.workers or not nodes or queue.new_worker is None, f"{queue.name} has a worker"
    assert queue.pooled or len(queue.workers) <= 1, f"{queue.name} has one worker"
    held = [*queue.in_order, *(node for _, _, node in queue.out_of_order)]
    assert queue.ready == len(held), f"{queue.name} counts what it holds"
    queued = {*held, *(worker.successor for worker in queue.workers)}
    if ready := [node for node in nodes if node.state == READY]:
        assert queued.issuperset(ready), f"{queue.name} has queued its ready nodes"
        assert any(worker.awake for worker in queue.workers), f"{queue.name} loses no wake-up"
    for worker in queue.workers:
        assert worker.awake != (worker in queue.idle), f"a worker of {queue.name} is awake or idle"


def _check_pool(pool: WorkerPool) -> None:
    assert pool.awake == sum(worker.awake for worker in pool.workers.values()), "awake is counted"


def _records(node: Node) -> tuple[tuple[Record, ...], ...]:
    nest = node.nest
    return (node.reads, node.writes) if nest is None else (nest.reads, nest.writes)
