"""A queue for non-blocking work: a node's function starts it, and a poller ends it later.

That is how one thread keeps any number of collectives under way, each waiting for other processes.
A `COLLECTIVE` here begins even if its input is spoilt, and is given that failure.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any, Final

from aioflow._platform import running_loop, uninterrupted
from aioflow.runtime.context import this_thread
from aioflow.runtime.core.failure import Failure
from aioflow.runtime.core.node import COLLECTIVE, Node
from aioflow.runtime.core.run_queue import RunQueue
from aioflow.runtime.execution.call import call, spoilt_input
from aioflow.runtime.execution.worker import ThreadWorker
from aioflow.runtime.issuing import issue, issue_unthrottled
from aioflow.runtime.session_state import enter, leave, scheduler, state

_POLL_IN_CALLER_SECONDS: Final = 100e-6


def polled_queue(name: str, poller: Any) -> RunQueue:
    """`poller.poll()` gets on with all that has begun, calls `end_task` for what has ended, and
    returns the seconds until next time, or None if it is idle. `poller.ahead_of(node)`, called
    under the lock, gives the nodes that must begin before that one can."""
    queue = RunQueue(name, None, PollingWorker, owner=name)
    queue.poller = poller
    return queue


def poll_soon(queue: RunQueue) -> None:
    for worker in list(queue.workers):
        worker.wake()


def issue_and_poll_here(new: Node, also: Callable[[], object]) -> None:
    """`issue`, and if it is ready begin it on this thread and poll for a moment. If it ends by
    then, that saves two thread wake-ups: half of its time. Done only on an event loop."""
    crowded = len(scheduler.pending) >= state.count_mark
    if running_loop() is None or this_thread.polling or crowded:
        issue(new, also)
    else:
        uninterrupted(_poll_here, new, also)


def _poll_here(new: Node, also: Callable[[], object]) -> None:
    issue_unthrottled(new, True, also)
    if not new.claimed:
        return
    this_thread.polling = True
    try:
        _begin(new)
        until = time.monotonic() + _POLL_IN_CALLER_SECONDS
        pause = new.queue.poller.poll()
        while not new.done and time.monotonic() < until:
            pause = new.queue.poller.poll()
    finally:
        this_thread.polling = False
    if pause is not None:
        poll_soon(new.queue)


class PollingWorker(ThreadWorker):
    def serve(self) -> None:
        poll = self.queue.poller.poll
        while not self.dismissed:
            self._begin_ready()
            pause = poll()
            if self.awake or self.dismissed:
                continue
            if pause == 0:
                os.sched_yield()
            else:
                self.bell.acquire(True, -1 if pause is None else pause)

    def _begin_ready(self) -> None:
        while self.awake and (node := self.take()) is not None:
            self.since = time.monotonic()
            if node.kind == COLLECTIVE:
                _begin(node)
                continue
            outcome = call(node)  # a fetch, which runs where its value was made
            failure = outcome if isinstance(outcome, Failure) else None
            enter()
            try:
                scheduler.finish(node, outcome if failure is None else None, failure, self)
            finally:
                leave()


def _begin(node: Node) -> None:
    state.tasks[node] = time.monotonic()
    begin = node.function
    node.drop_call()
    begin(spoilt_input(node))
