"""Nodes that something other than a worker completes: a future, or a task on a user's loop.

The session sees such a node as running, so it is listed, waited for and cancelled like any other.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Any
from weakref import WeakSet

from aioflow.runtime.core.failure import Failure
from aioflow.runtime.core.node import Node
from aioflow.runtime.core.run_queue import RunQueue
from aioflow.runtime.execution.coroutines import end_task
from aioflow.runtime.lifecycle.hooks import hooks
from aioflow.runtime.session_state import change, locked, scheduler, state

caller_queue = RunQueue("caller", None, None)

# The asyncio futures that nodes follow, by loop. Changed under the lock.
futures: dict[asyncio.AbstractEventLoop, dict[Node, Any]] = {}
hooks.forked.append(futures.clear)
followed: WeakSet[Any] = WeakSet()  # all that have ever been there, for a quick look-up


def begin(new: Node, stop: Callable[[], object], future: Any = None) -> None:
    """Register `new` as it is issued; cancelling it calls `stop`. A `future` needs the lock."""
    if new.done:  # its scope has been cancelled
        return
    new.stop = stop
    state.tasks[new] = monotonic()
    if asyncio.isfuture(future):
        futures.setdefault(future.get_loop(), {})[new] = future
        followed.add(future)


def end_as(node: Node, future: Any) -> None:
    """End `node` as the future that it follows has ended; if that has not, as cancelled."""
    change(_end_as, node, future)


def end_stranded_futures(stopping: asyncio.AbstractEventLoop | None = None) -> None:
    """Before a wait: catch up with futures whose loop is not going to run their callbacks.

    That is one that has stopped, or is `stopping` for the wait. Those that never can end are
    cancelled: their loop has closed, or the program has ended without it.
    """
    for loop in list(futures):
        if loop is stopping or not loop.is_running():
            for_good = loop.is_closed() or (state.shutting_down and loop is not stopping)
            for node, future in locked(futures.get(loop, {}).copy).items():
                if for_good or future.done():
                    end_as(node, future)


def _forget(node: Node, future: Any) -> None:
    if asyncio.isfuture(future) and (of_loop := futures.get(loop := future.get_loop())):
        of_loop.pop(node, None)
        if not of_loop:
            del futures[loop]


def _end_as(node: Node, future: Any) -> None:
    if node.done:
        return
    value = failure = None
    if not future.done() or future.cancelled():
        failure = Failure(scheduler, node, None)
    elif (error := future.exception()) is not None:
        failure = Failure(scheduler, node, error).report()
    else:
        value = future.result()
    _forget(node, future)
    end_task(node, value, failure)
