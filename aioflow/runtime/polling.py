"""A lane whose instructions are only begun by their function, and end when a poller says so.

That is how one thread keeps any number of collectives under way, each waiting for other processes.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

from aioflow.runtime import execution, scheduler
from aioflow.runtime.context import SPENT
from aioflow.runtime.lane import Lane
from aioflow.runtime.ledger import effects, flush, hooks, ledger, lock
from aioflow.runtime.states import COLLECTIVE
from aioflow.runtime.worker import Worker

if TYPE_CHECKING:
    from aioflow.runtime.failure import Failure
    from aioflow.runtime.instruction import Instruction


class Poller(Protocol):
    def poll(self) -> float | None:
        """Get on with all that has begun. Returns the seconds until next time; None if idle."""

    def ahead_of(self, instruction: Instruction[Any]) -> Iterable[Instruction[Any]]:
        """What must begin before `instruction` can. Called under the lock."""


class PolledLane(Lane):
    """A `COLLECTIVE` here begins even if its input is spoilt, and is given that failure."""

    def __init__(self, name: str, poller: Poller) -> None:
        super().__init__(name, None)
        self.poller = poller
        self.owner = name

    def new_worker(self, slot: int) -> Worker:
        return _PollingWorker(self, slot)

    def ahead_of(self, instruction: Instruction[Any]) -> Iterable[Instruction[Any]]:
        return self.poller.ahead_of(instruction)

    def poll_soon(self) -> None:
        for worker in list(self.workers):
            worker.wake()


def end(instruction: Instruction[Any], failure: Failure | None) -> None:
    """Called by the poller."""
    instruction._lane.completed += 1
    began = ledger.coroutines.pop(instruction)
    if (tracer := hooks.tracer) is not None:
        tracer(instruction, failure, None, began, monotonic())
    with lock:
        scheduler.finish(instruction, None, failure, None)
    flush()


class _PollingWorker(Worker):
    lane: PolledLane

    def _drain(self) -> None:
        """The loop's timers count milliseconds, so this thread sleeps on its bell instead."""
        self._lingering = True
        poll = self.lane.poller.poll
        while not self.dismissed:
            if self in ledger.awake:
                self._run_ready()
            pause = poll()
            if self in ledger.awake or self.dismissed:
                continue
            if pause == 0:
                os.sched_yield()
            else:
                self._bell.acquire(True, -1 if pause is None else pause)
        super()._drain()

    def _run_ready(self) -> None:
        while True:
            with lock:
                current = self.lane.take(self)
            if effects:
                flush()
            if current is None:
                return
            self.since = ledger.coroutines[current] = monotonic()
            if current._kind == COLLECTIVE:
                begin, current._function, current._context = current._function, tuple, SPENT
                begin(_spoilt_input(current))
            else:  # a fetch, which runs where its value was made
                current._value, failure = execution.call(current)
                current._context = SPENT
                del ledger.coroutines[current]
                with lock:
                    scheduler.finish(current, current._value, failure, self)


def _spoilt_input(instruction: Instruction[Any]) -> Failure | None:
    for record in instruction._reads:
        if record.failure is not None:
            return record.failure
    for source in instruction._inputs:
        if source._failure is not None:
            return source._failure
    for record in instruction._writes:
        record.failure = None
    return None
