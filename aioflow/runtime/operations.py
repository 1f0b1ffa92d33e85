"""What other packages may do to issued work, and ask about it. Each function takes the lock."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice
from typing import Any

from aioflow.runtime.core.failure import Failure
from aioflow.runtime.core.node import RUNNING, Node
from aioflow.runtime.core.record import Record
from aioflow.runtime.core.run_queue import RunQueue
from aioflow.runtime.session_state import change, change_core, locked, scheduler, state


def on_end(new: Node, callback: Callable[[], object]) -> None:
    """Before its issue: have `callback` called, on any thread and briefly, once `new` is done."""
    new.waiters = {**(new.waiters or {}), callback: None}


def on_wait(new: Node, callback: Callable[[bool], object]) -> None:
    """Before its issue: have `callback` told, under the lock, each time someone begins to wait for
    `new`, and whether that blocks their thread."""
    new.on_wait = callback


def cancel(node: Node) -> None:
    """Stop it from starting, or cancel its coroutine. A function that has started runs on."""
    if not node.done:
        change_core(_cancel, node)


def finish_running(node: Node, value: Any, failure: Failure | None) -> None:
    """End a node that is running with no worker, unless it has ended."""
    change_core(_finish_running, node, value, failure)


def absorb(choose: Callable[[], list[Node]], running: Node, run: Callable[[], bool]) -> bool:
    """Have the `running` node do the work of queued neighbours.

    `choose` picks them, under the lock. They cannot start while `run` does their work, and if that
    returns True they find nothing left to do. They keep their places in the order either way.
    """
    neighbours: list[Node] = []
    change(_reserve, choose, running, neighbours)
    if not (neighbours and run()):
        return False
    for node in neighbours:
        node.drop_call()
    return True


def orphan(record: Record) -> None:
    """Its last user has let go of `record`: only the queue can still want its memory."""
    weight = record.weight
    if weight is not None:
        weight.orphaned = True
        queued = record.writer is not None or bool(record.readers)
        # Once the session has closed, a frozen daemon thread may hold the lock for good.
        if weight.nbytes and queued and not state.closed:
            change_core(recount, record)


def recount(record: Record) -> None:
    """Under the lock: the memory behind `record` has changed."""
    scheduler.recount(record)


def close_queue(queue: RunQueue) -> None:
    """End its threads once what is queued has finished."""
    queue.closing = True
    if queue.workers and not state.closed:  # as in `orphan`
        change(scheduler.pool.dismiss_if_unused, queue)


def complete_launches(launcher: Any, through: int, fault: Failure | None = None) -> None:
    """Under the lock: its device has completed its first `through` launches, or lost them."""
    scheduler.complete(launcher, through, fault)


def fail_unstarted(node: Node, failure: Failure) -> None:
    """Under the lock: end `node` if it has yet to start."""
    if node.state < RUNNING:
        scheduler.abort(node, failure)


def pending_nodes(limit: int | None = None) -> list[Node]:
    """The nodes that are in the order, oldest first."""
    return locked(lambda: list(islice(scheduler.pending, limit)))


def _reserve(choose: Callable[[], list[Node]], running: Node, neighbours: list[Node]) -> None:
    neighbours.extend(choose())
    scheduler.hold_behind(running, neighbours)


def _finish_running(node: Node, value: Any, failure: Failure | None) -> None:
    if node.state == RUNNING:
        node.stop = None
        node.queue.completed += 1
        if node.queue.launcher is None:
            scheduler.finish(node, value, failure, None)
        else:  # on the device's thread, which gets no signals
            scheduler.launch(node, value, failure, None)


def _cancel(node: Node) -> None:
    scheduler.cancel(node)
