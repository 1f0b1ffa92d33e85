"""Refuses a wait, made inside an instruction, for work that needs the waiter to move on first.

Each such wait is checked as it begins, so a cycle through several streams is caught by whichever
wait would close it.
"""

from __future__ import annotations

from collections.abc import Iterator

from aioflow.runtime.callsite import format_line
from aioflow.runtime.core.node import FINISHED, RUNNING, Node
from aioflow.runtime.core.pool import WorkerPool
from aioflow.runtime.core.run_queue import Worker
from aioflow.runtime.errors import DeadlockError


def refuse_block(pool: WorkerPool, worker: Worker, target: Node) -> None:
    """Raise if `target` cannot finish while `worker` blocks."""
    queue = worker.queue
    last_thread = not queue.pooled or (
        queue.blocked + 1 >= len(queue.workers) and not pool.has_room()
    )
    for needed in needs(pool, target):
        if needed is worker.current:
            raise _waits_for_itself(needed, target)
        has_thread = queue.pooled and needed.state == RUNNING
        if needed.queue is queue and last_thread and needed.state < FINISHED and not has_thread:
            raise DeadlockError(
                f"waiting for {target.name} blocks {queue.describe()}, which has yet to run "
                f"{needed.name} (issued at {format_line(needed.callsite)}); "
                "await it from a coroutine, or give it another stream"
            )


def begin_await(pool: WorkerPool, waiter: Node, target: Node) -> None:
    """Raise if `target` needs the coroutine `waiter` to finish."""
    if waiter in needs(pool, target):
        raise _waits_for_itself(waiter, target)
    waiter.awaits = target


def end_await(waiter: Node) -> None:
    waiter.awaits = None


def needs(pool: WorkerPool, target: Node) -> Iterator[Node]:
    """`target` and everything that must move before it can be done."""
    blocked = [worker for worker in pool.workers.values() if worker.blocked_on is not None]
    stack, seen = [] if target.done else [target], {target}
    while stack:
        needed = stack.pop()
        yield needed
        further = list(needed.predecessors or ())
        if needed.queue.poller is not None:
            further += needed.queue.poller.ahead_of(needed)
        if needed is not target and needed.nest is not None:
            further += needed.nest.children
        waits = [needed.awaits]
        if needed.state < FINISHED:
            waits += [
                worker.blocked_on
                for worker in blocked
                if worker.current is needed
                or (worker.queue is needed.queue and not worker.queue.pooled)
            ]
        further += [awaited for awaited in waits if awaited is not None and not awaited.done]
        for each in further:
            if each not in seen:
                seen.add(each)
                stack.append(each)


def _waits_for_itself(waiter: Node, target: Node) -> DeadlockError:
    what = "itself" if waiter is target else f"{target.name}, which cannot finish before it does"
    return DeadlockError(
        f"{waiter.name} (issued at {format_line(waiter.callsite)}) waits for {what}"
    )
