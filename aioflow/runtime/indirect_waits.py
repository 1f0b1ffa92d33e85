"""Finds deadlocks in which an instruction waits through a child task, a batcher or a loader.

What such a wait depends on can change with no event to tell us. So it is checked on a timer, and a
wait that ends before the first check costs almost nothing.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextvars import Context

from aioflow._platform import completed_by, is_awaited_by, running_loop
from aioflow.runtime.context import current_node
from aioflow.runtime.core import deadlock
from aioflow.runtime.core.node import Node
from aioflow.runtime.errors import DeadlockError
from aioflow.runtime.execution.wakeups import TaskWakeup, ThreadWakeup
from aioflow.runtime.lifecycle.hooks import hooks
from aioflow.runtime.session_state import locked, scheduler

_FIRST_PERIOD = 0.05
_LONGEST_PERIOD = 1.0

# An instruction's entries are changed by the thread that runs it. Others read copies of `_waits`.
_waits: dict[Node, dict[IndirectWait, None]] = {}
_timers: dict[Node, asyncio.TimerHandle] = {}
hooks.forked += [_waits.clear, _timers.clear]


class IndirectWait:
    """A `with` block around a wait. On a deadlock it calls `wake`, then raises `DeadlockError`."""

    def __init__(self, needs: Callable[[], Iterable[Node]], wake: Callable[[], object]) -> None:
        """`needs`, called under the lock, returns the nodes that the wait depends on."""
        self.needs, self.wake = needs, wake
        self._waiter = current_node()
        self.task: asyncio.Task[object] | None = None
        self.cycle: str | None = None

    def __enter__(self) -> IndirectWait:
        waiter, loop = self._waiter, running_loop()
        if waiter is None or waiter.done or (waiter.task and waiter.task.get_loop() is not loop):
            self._waiter = None
            return self
        _waits.setdefault(waiter, {})[self] = None
        if loop is not None:
            self.task = asyncio.current_task()
            if waiter not in _timers:
                _check_later(waiter, loop, _FIRST_PERIOD)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if (waiter := self._waiter) is not None and (waits := _waits.get(waiter)) is not None:
            waits.pop(self, None)
            if not waits:
                del _waits[waiter]
                if (timer := _timers.pop(waiter, None)) is not None:
                    timer.cancel()
        if self.cycle is not None and kind is None:
            raise DeadlockError(self.cycle)

    def block(self, wakeup: ThreadWakeup) -> None:
        """Wait on this thread, where no timer can run."""
        period = _FIRST_PERIOD
        while not wakeup.wait(None if self._waiter is None else period):
            assert self._waiter is not None
            _check(self._waiter)
            period = min(2 * period, _LONGEST_PERIOD)


def awaited_nodes(task: asyncio.Task[object]) -> list[Node]:
    """Under the lock: what a task that is no instruction awaits, itself or through other tasks."""
    return [
        node
        for node in scheduler.pending
        for waiter in list(node.waiters or ())
        if isinstance(waiter, TaskWakeup) and is_awaited_by(waiter.task(), task)
    ]


def watch_asyncio_wait(target: Node, callback: object) -> None:
    """If `callback` is that of an `asyncio.wait` that needs `target`, have it raise on a cycle."""
    if current_node() is None or (waiter := completed_by(callback)) is None:
        return

    def refuse() -> None:
        if not waiter.done():
            waiter.set_exception(DeadlockError(wait.cycle))

    wait = IndirectWait(lambda: [] if target.done else [target], refuse).__enter__()
    waiter.add_done_callback(lambda _: wait.__exit__(asyncio.CancelledError))


def _check_later(waiter: Node, loop: asyncio.AbstractEventLoop, period: float) -> None:
    def check() -> None:
        _check_later(waiter, loop, min(2 * period, _LONGEST_PERIOD))
        _check(waiter)

    _timers[waiter] = loop.call_later(period, check, context=Context())


def _check(waiter: Node) -> None:
    for wait in locked(_refuse_cycles, waiter):
        wait.wake()


def _refuse_cycles(waiter: Node) -> list[IndirectWait]:
    search = deadlock.CycleSearch(scheduler.pool, waiter, _needed_by)
    refused = []
    for wait in list(_blocking_waits(waiter)):
        if cycle := search.through(wait.needs()):
            wait.cycle = deadlock.describe_cycle(cycle)
            refused.append(wait)
    return refused


def _blocking_waits(waiter: Node) -> Iterator[IndirectWait]:
    """The waits that hold up `waiter`: not those of tasks that it started but is not awaiting."""
    task = waiter.task
    for wait in () if waiter.done else list(_waits.get(waiter, ())):
        if wait.cycle is None and (not (task and wait.task) or is_awaited_by(wait.task, task)):
            yield wait


def _needed_by(waiter: Node) -> list[Node]:
    return [node for wait in _blocking_waits(waiter) for node in wait.needs()]
