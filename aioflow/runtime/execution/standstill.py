"""A watchdog that releases held producers (`core/producers.py`) when the work ahead stalls.

That work may be waiting for one of them in a way that nothing declares, such as an event.
"""

from __future__ import annotations

import heapq
from time import monotonic

from aioflow._platform import start_daemon
from aioflow.runtime.core.node import WAITING, Node
from aioflow.runtime.core.producers import blocker_of
from aioflow.runtime.execution.wakeups import ThreadWakeup
from aioflow.runtime.lifecycle.hooks import hooks
from aioflow.runtime.session_state import change, scheduler, state

_TIMEOUT = 1.0
_PERIOD = 0.25  # between checks; during a stall, each releases twice as many as the last

_held = scheduler.pool.held


class _Watchdog:
    """A thread that lasts while any producer is held. Guarded by the session's lock."""

    current: _Watchdog | None = None

    def __init__(self) -> None:
        self.wakeup = ThreadWakeup()
        self._front = 0  # the number of the node at the head of the backlog, at the last check
        self._since = monotonic()
        self._timeout = min(_TIMEOUT, state.options.stall_timeout)
        self._allowance = 1

    def start(self) -> None:
        start_daemon(self._main, "aioflow-backpressure", lambda _: change(self._give_up))

    def _main(self, thread: object) -> None:
        while _Watchdog.current is self:
            self.wakeup.wait(min(_PERIOD, self._timeout))
            change(self._check)

    def _check(self) -> None:
        if not _held.nodes:
            _Watchdog.current = None
            return
        front, waited = _front(min(_held.nodes, key=_number)), monotonic() - self._since
        if front != self._front:  # it moved: the consumer is only slow, so wait longer next time
            self._timeout = max(self._timeout, 2 * waited)
            self._front, self._since, self._allowance = front, monotonic(), 1
        elif waited >= self._timeout:
            _release(self._allowance)
            self._allowance *= 2

    def _give_up(self) -> None:
        _Watchdog.current = None
        _release(len(_held.nodes))


def on_change() -> None:
    change(_start_or_wake)


def _start_or_wake() -> None:
    if _Watchdog.current is not None:
        scheduler.outbox.append(_Watchdog.current.wakeup)
    elif _held.nodes:
        _Watchdog.current = _Watchdog()
        scheduler.outbox.append(_Watchdog.current.start)


def _release(count: int) -> None:
    for node in heapq.nsmallest(count, _held.nodes, key=_number):
        _held.exempt_through = max(_held.exempt_through, node.number)
        _held.discard(node)
        scheduler.pool.push(node, None)


def _front(producer: Node) -> int:
    node = blocker_of(producer)
    while node is not None and node.state == WAITING and node.predecessors:
        node = min(node.predecessors, key=_number)
    return 0 if node is None else node.number


def _number(node: Node) -> int:
    return node.number


def _forget_parent() -> None:
    _Watchdog.current, _held.exempt_through = None, 0
    _held.clear()


hooks.forked.append(_forget_parent)
