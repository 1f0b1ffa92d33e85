"""What happens when an allocation fails: free what can be freed, wait a little, try again."""

from __future__ import annotations

import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from aioflow.runtime import waiting
from aioflow.runtime.context import current_node, this_thread
from aioflow.runtime.core.node import READY, Node
from aioflow.runtime.errors import OutOfMemoryError
from aioflow.runtime.lifecycle.hooks import hooks
from aioflow.runtime.operations import pending_nodes
from aioflow.runtime.session_state import holding_lock, scheduler, state

Result = TypeVar("Result")

_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.05
# Nodes that are retrying an allocation. They free nothing, so they do not wait for each other.
# No lock: each adds and removes only itself.
_starving: set[Node | None] = set()


def retry_allocation(allocate: Callable[[], Result], explain: Callable[[], str]) -> Result:
    """Call after `allocate` has raised `MemoryError`. `explain` words the final error."""
    asker = current_node()
    _starving.add(asker)
    try:
        for _ in _attempts(asker):
            for release in hooks.release_memory:
                release()
            with contextlib.suppress(MemoryError):
                return allocate()
    finally:
        _starving.discard(asker)
    raise OutOfMemoryError(explain()) from None


def _attempts(asker: Node | None) -> Iterator[None]:
    """Yields while other work may free something, until `stall_timeout` passes with none ending."""
    yield
    gc.collect()
    last = scheduler.issued if asker is None else asker.root - 1
    fewest, deadline, pause = None, 0.0, _FIRST_PAUSE
    while True:
        earlier = _earlier_work(last)
        hopeful = any(each not in _starving for each in earlier) or _others_are_running()
        yield
        if fewest is None or len(earlier) < fewest:
            fewest, deadline = len(earlier), time.monotonic() + state.options.stall_timeout
        if not hopeful or holding_lock() or time.monotonic() > deadline:
            return
        # Only earlier work may have this thread's core: later work would ask for memory too.
        queued = any(each.state == READY for each in earlier)
        with waiting.blocking_section() if queued else contextlib.nullcontext():
            time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _earlier_work(last: int) -> list[Node]:
    """What would have ended by now if calls ran one by one, less what this thread holds up."""
    worker = this_thread.worker
    held_up = worker.queue if worker is not None and not worker.queue.pooled else None
    return [each for each in pending_nodes() if each.root <= last and each.queue is not held_up]


def _others_are_running() -> bool:
    """A thread between instructions counts: it has yet to drop the inputs of the last one."""
    return any(
        worker.awake
        and worker is not this_thread.worker
        and worker.blocked_on is None
        and (worker.current is None or worker.current not in _starving)
        for worker in list(scheduler.pool.workers.values())
    )
