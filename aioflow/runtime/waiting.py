"""Waiting for instructions, from any thread or event loop."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Generator, Iterator
from functools import partial
from types import coroutine
from typing import TYPE_CHECKING, Any

from aioflow.runtime import advice, deadlock, scheduler
from aioflow.runtime.context import running, this_thread
from aioflow.runtime.errors import DeadlockError
from aioflow.runtime.ledger import effects, flush, holding_lock, ledger, lock, locked
from aioflow.runtime.states import LAUNCHED
from aioflow.runtime.wakeups import TaskWakeup, ThreadWakeup

if TYPE_CHECKING:
    from aioflow.runtime.instruction import Instruction

Batch = Callable[[], list["Instruction[Any]"]]


@coroutine
def suspend(target: Instruction[Any]) -> Generator[Any, None, None]:
    """Suspend this task until `target` is done. Cancelling the task leaves `target` alone."""
    wakeup = TaskWakeup(partial(_subscribe, target))
    waiter = running.get()
    if waiter is not None and waiter._task is not asyncio.current_task():
        waiter = None
    try:
        if waiter is not None:
            locked(partial(deadlock.begin_await, waiter, target))
        yield wakeup
    except BaseException:
        _unsubscribe(target, wakeup)
        raise
    finally:
        if waiter is not None:
            deadlock.end_await(waiter)


def block(
    target: Instruction[Any], timeout: float | None, wakeup: ThreadWakeup | None = None
) -> bool:
    """Block until `target` is done; False if `timeout` or a call of `wakeup` comes first."""
    if holding_lock() or this_thread.polling:
        raise DeadlockError(
            f"cannot wait for {target.name} here: this finalizer or signal handler interrupted "
            "aioflow itself. Issue the work without waiting for it"
        )
    advice.warn_if_on_a_debugged_loop()
    return sleep_until_done(target, timeout, wakeup)


def sleep_until_done(
    target: Instruction[Any], timeout: float | None, wakeup: ThreadWakeup | None = None
) -> bool:
    """`block` without its refusal and its warning, for a brief pause of aioflow's own."""
    wakeup = wakeup or ThreadWakeup()
    try:
        _subscribe(target, wakeup)
        if this_thread.worker is None:
            wakeup.wait(timeout)
        else:
            with off_duty(target, for_good=timeout is None):
                wakeup.wait(timeout)
    finally:
        if not target._done:
            _unsubscribe(target, wakeup)
    return target._done


@contextlib.contextmanager
def off_duty(target: Instruction[Any] | None = None, *, for_good: bool = False) -> Iterator[None]:
    """While a stream's thread blocks, for `target` if given, let its pool use another."""
    worker = this_thread.worker
    if worker is None:
        yield
        return
    lane = worker.lane

    def step_aside() -> None:
        if target is not None:
            deadlock.refuse_block(worker, target)
        worker.blocked_on = target if for_good else None
        lane.blocked += 1
        if lane.ready:
            lane.rouse()

    locked(step_aside)
    try:
        yield
    finally:
        with lock:
            worker.blocked_on = None
            lane.blocked -= 1
        flush()


def issued_so_far() -> Batch:
    """The unfinished work issued up to now, and whatever that work goes on to issue."""
    flush()  # what finalizers have issued counts too
    return issued_between(0, locked(lambda: ledger.issued))


def issued_between(after: int, last: int) -> Batch:
    def unfinished() -> list[Instruction[Any]]:
        pending = locked(ledger.pending.copy)
        return [each for each in pending if after < each._root <= last and not each._done]

    return unfinished


def block_for_all(unfinished: Batch, timeout: float | None = None) -> bool:
    deadline = None if timeout is None else time.monotonic() + timeout
    while batch := unfinished():
        while batch:
            newest = batch.pop()  # the rest tend to be done by then, so this wakes once
            left = None if deadline is None else deadline - time.monotonic()
            if not newest._done and not block(newest, left):
                return False
    return True


async def wait_for_all(unfinished: Batch) -> None:
    while batch := unfinished():
        while batch:
            newest = batch.pop()
            if not newest._done:
                await suspend(newest)


def _subscribe(target: Instruction[Any], wakeup: Callable[[], object]) -> None:
    with lock:
        if target._done:
            effects.append(wakeup)
        elif target._waiters is None:
            target._waiters = [wakeup]
        else:
            target._waiters.append(wakeup)
        if target._state == LAUNCHED:
            scheduler.hurry(target)
    if effects:
        flush()


def _unsubscribe(target: Instruction[Any], wakeup: Callable[[], object]) -> None:
    with lock:
        if target._waiters is not None and wakeup in target._waiters:
            target._waiters.remove(wakeup)
    flush()
