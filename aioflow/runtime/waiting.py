"""Waiting for nodes, from any thread or event loop."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Generator, Iterator
from functools import partial
from types import coroutine
from typing import Any

from aioflow._platform import held_up_by, running_loop
from aioflow.runtime import blocking_warnings
from aioflow.runtime.callsite import format_line
from aioflow.runtime.context import current_node, this_thread
from aioflow.runtime.core import deadlock
from aioflow.runtime.core.node import LAUNCHED, Node
from aioflow.runtime.errors import DeadlockError
from aioflow.runtime.execution import external
from aioflow.runtime.execution.wakeups import TaskWakeup, ThreadWakeup
from aioflow.runtime.indirect_waits import IndirectWait
from aioflow.runtime.operations import pending_nodes
from aioflow.runtime.session_state import change, flush, holding_lock, locked, scheduler

# Lists the nodes of some group that are unfinished now. Not related to serving's batches.
Batch = Callable[[], list[Node]]


@coroutine
def suspend(target: Node) -> Generator[Any, None, None]:
    """Suspend this task until `target` is done. Cancelling the task leaves `target` alone."""
    if external.futures:
        external.end_stranded_futures()
        _refuse_to_wait_for_this_task(target)
    wakeup = TaskWakeup(partial(subscribe, target, blocks=False))
    waiter = current_node()
    direct = waiter if waiter is not None and waiter.task is asyncio.current_task() else None
    try:
        if direct is not None:
            locked(partial(deadlock.begin_await, scheduler.pool, direct, target))
        if waiter is direct:
            yield wakeup
        else:
            with IndirectWait(partial(list, (target,)), wakeup):
                yield wakeup
    except BaseException:
        unsubscribe(target, wakeup)
        raise
    finally:
        if direct is not None:
            locked(partial(deadlock.end_await, direct))


def result_of(target: Node, timeout: float | None = None) -> Any:
    """Block for the value of `target`, or raise its failure."""
    if not target.done and not block(target, timeout):
        raise TimeoutError(f"{target.name} did not finish within {timeout} s")
    if target.failure is not None:
        try:
            raise target.failure.see()
        finally:
            del target  # avoids a reference cycle through the traceback
    return target.value


def block(target: Node, timeout: float | None, wakeup: ThreadWakeup | None = None) -> bool:
    """Block until `target` is done; False if `timeout` or a call of `wakeup` comes first."""
    if holding_lock() or this_thread.polling:
        raise DeadlockError(
            f"cannot wait for {target.name} here: this finalizer or signal handler interrupted "
            "aioflow itself. Issue the work without waiting for it"
        )
    if external.futures:
        _refuse_to_block_their_loop(target)
    blocking_warnings.warn_if_on_a_debugged_loop()
    return sleep_until_done(target, timeout, wakeup)


def sleep_until_done(
    target: Node, timeout: float | None, wakeup: ThreadWakeup | None = None
) -> bool:
    """`block` without its refusals and its warning, for a brief pause of aioflow's own."""
    wakeup = wakeup or ThreadWakeup()
    try:
        subscribe(target, wakeup, blocks=True)
        if this_thread.worker is None:
            wakeup.wait(timeout)
        else:
            with blocking_section(target, for_good=timeout is None):
                wakeup.wait(timeout)
    finally:
        if not target.done:
            unsubscribe(target, wakeup)
    return target.done


@contextlib.contextmanager
def blocking_section(target: Node | None = None, *, for_good: bool = False) -> Iterator[None]:
    """While a stream's thread blocks, for `target` if given, let its pool use another.

    `for_good` says that the wait has no timeout, so that it can be part of a deadlock.
    """
    worker, pool = this_thread.worker, scheduler.pool
    if worker is None:
        yield
        return

    def step_aside() -> None:
        if target is not None:
            deadlock.refuse_block(pool, worker, target)
        pool.block(worker, target if for_good else None)

    locked(step_aside)
    try:
        yield
    finally:
        locked(partial(pool.unblock, worker))


def issued_so_far() -> Batch:
    """The unfinished work issued up to now, and whatever that work goes on to issue."""
    flush()  # what finalizers have issued counts too
    return issued_between(0, locked(lambda: scheduler.issued))


def issued_between(after: int, last: int) -> Batch:
    return lambda: [each for each in pending_nodes() if after < each.root <= last and not each.done]


def block_for_all(unfinished: Batch, timeout: float | None = None) -> bool:
    deadline = None if timeout is None else time.monotonic() + timeout
    for node in _newest_first(unfinished):
        if not block(node, None if deadline is None else deadline - time.monotonic()):
            return False
    return True


async def wait_for_all(unfinished: Batch) -> None:
    for node in _newest_first(unfinished):
        await suspend(node)


def _newest_first(unfinished: Batch) -> Iterator[Node]:
    """The rest tend to be done when the newest is, so the waiter wakes once.

    Holding the whole list would keep every result alive, so take 1, 2, 4, ... nodes at a time.
    """
    count = 1
    while batch := unfinished()[-count:]:
        while batch:
            if not batch[-1].done:
                yield batch[-1]
            batch.pop()
        count *= 2


def subscribe(target: Node, wakeup: Callable[[], object], blocks: bool | None) -> None:
    """Have `wakeup` called once `target` is done. `blocks` says whether a thread is going to block
    for it, or is None if nothing waits."""
    done, launcher, on_wait = locked(_add_waiter, target, wakeup)
    waiter = None if blocks is None else current_node()
    if waiter is not None and waiter.priority < target.priority:
        change(scheduler.promote, target, waiter.priority)
    if scheduler.pool.held.nodes:
        change(scheduler.want, target)
    if done:
        wakeup()
    elif launcher is not None:
        launcher.hurry(target)
    elif on_wait is not None and blocks is not None:
        change(on_wait, blocks)


def unsubscribe(target: Node, wakeup: Callable[[], object]) -> bool:
    """Whether it was still waiting."""
    return locked(lambda: (target.waiters or {}).pop(wakeup, True) is None)


def _add_waiter(target: Node, wakeup: Callable[[], object]) -> tuple[bool, Any, Any]:
    if not target.done:
        if target.waiters is None:
            target.waiters = {}
        target.waiters[wakeup] = None
    return target.done, target.queue.launcher if target.state == LAUNCHED else None, target.on_wait


def _refuse_to_wait_for_this_task(target: Node) -> None:
    """`target` may need this task, or one that awaits it, through `reads` or `af.after`."""
    task = asyncio.current_task()
    if task is None or not (held := [f for f in held_up_by(task) if f in external.followed]):
        return
    ours = external.futures.get(task.get_loop(), {})
    needed = locked(
        lambda: [n for n in deadlock.needs(scheduler.pool, target) if ours.get(n) in held]
    )
    if needed:
        raise DeadlockError(
            f"the task {needed[0].name} waits for {target.name}, which cannot finish before it "
            f"does: work issued at {format_line(needed[0].callsite)} depends on that task"
        )


def _refuse_to_block_their_loop(target: Node) -> None:
    """A future cannot end while the thread of its loop blocks."""
    loop = running_loop()
    external.end_stranded_futures(loop)
    if loop is not None and (ours := external.futures.get(loop)):
        needed = locked(lambda: [n for n in deadlock.needs(scheduler.pool, target) if n in ours])
        if needed:
            raise DeadlockError(
                f"waiting for {target.name} blocks the event loop that has yet to complete "
                f"{needed[0].name} (issued at {format_line(needed[0].callsite)}); await it instead"
            )
