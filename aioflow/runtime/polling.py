"""A lane whose instructions are only begun by their function, and end when a poller says so.

That is how one thread keeps any number of collectives under way, each waiting for other processes.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterable
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

from aioflow.runtime import execution, scheduler
from aioflow.runtime.context import SPENT, this_thread
from aioflow.runtime.failure import Failure
from aioflow.runtime.issuing import issue
from aioflow.runtime.lane import Lane
from aioflow.runtime.ledger import change, effects, flush, hooks, ledger, lock
from aioflow.runtime.states import COLLECTIVE, RETIRED, RUNNING
from aioflow.runtime.worker import Worker

if TYPE_CHECKING:
    from aioflow.runtime.instruction import Instruction

_CALLERS_PATIENCE = 100e-6


class Poller(Protocol):
    def poll(self) -> float | None:
        """Get on with all that has begun. Returns the seconds until next time; None if idle."""

    def ahead_of(self, instruction: Instruction[Any]) -> Iterable[Instruction[Any]]:
        """What must begin before `instruction` can. Called under the lock."""

    def give_up(self, reason: str) -> None:
        """`poll` was interrupted, and its state cannot be trusted: fail all, now and later."""


class _Claim:
    """An issuer's wish to begin its instruction itself, if that is ready at once."""

    def __init__(self, instruction: Instruction[Any]) -> None:
        self.instruction = instruction
        self.thread = get_ident()
        self.granted = False


class PolledLane(Lane):
    """A `COLLECTIVE` here begins even if its input is spoilt, and is given that failure."""

    def __init__(self, name: str, poller: Poller) -> None:
        super().__init__(name, None)
        self.poller = poller
        self.owner = name
        self._claim: _Claim | None = None

    def push(self, ready: Instruction[Any], finisher: Worker | None) -> None:
        claim = self._claim
        if claim is not None and claim.instruction is ready and claim.thread == get_ident():
            claim.granted, ready._state = True, RUNNING
        else:
            super().push(ready, finisher)

    def issue_and_poll_here(self, new: Instruction[Any], place: Callable[..., None]) -> None:
        """If it ends within a moment, that saves two thread wake-ups: half of its time.

        Only on a running loop, where Ctrl-C cancels a task rather than raise between any two calls.
        """
        if asyncio._get_running_loop() is None or this_thread.polling:
            issue(new, place)
            return
        claim = self._claim = _Claim(new)
        try:
            issue(new, place)
            self._claim = None
            if claim.granted:
                self._poll_here(new)
        except BaseException as interrupt:
            self._claim, this_thread.polling = None, False
            if claim.granted:
                self.poller.give_up(f"{type(interrupt).__name__} interrupted {new.name}")
                ledger.coroutines.pop(new, None)
                if new._state != RETIRED:
                    change(scheduler.finish, new, None, new._failure or Failure(new, None), None)
                self.poll_soon()
            raise

    def _poll_here(self, claimed: Instruction[Any]) -> None:
        this_thread.polling = True
        _begin(claimed)
        until = monotonic() + _CALLERS_PATIENCE
        pause = self.poller.poll()
        while not claimed._done and monotonic() < until:
            pause = self.poller.poll()
        this_thread.polling = False
        if pause is not None:
            self.poll_soon()

    def new_worker(self, slot: int) -> Worker:
        return _PollingWorker(self, slot)

    def ahead_of(self, instruction: Instruction[Any]) -> Iterable[Instruction[Any]]:
        return self.poller.ahead_of(instruction)

    def poll_soon(self) -> None:
        for worker in list(self.workers):
            worker.wake()


def end(instruction: Instruction[Any], value: Any, failure: Failure | None) -> None:
    """Called by the poller."""
    instruction._lane.completed += 1
    began = ledger.coroutines.pop(instruction)
    if (tracer := hooks.tracer) is not None:
        tracer(instruction, failure, None, began, monotonic())
    with lock:
        scheduler.finish(instruction, value, failure, None)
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
            self.since = monotonic()
            if current._kind == COLLECTIVE:
                _begin(current)
            else:  # a fetch, which runs where its value was made
                current._value, failure = execution.call(current)
                current._context = SPENT
                with lock:
                    scheduler.finish(current, current._value, failure, self)


def _begin(instruction: Instruction[Any]) -> None:
    ledger.coroutines[instruction] = monotonic()
    begin, instruction._function, instruction._context = instruction._function, tuple, SPENT
    begin(_spoilt_input(instruction))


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
