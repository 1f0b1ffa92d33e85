"""The instruction that forms and answers a line's next batch.

A line with requests always has a turn, and each turn issues the next before it ends. So drains,
resets and exit find waiting requests as they find any other work, while a long line takes one
place in the session's queue.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Hashable
from contextvars import Context
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from aioflow.runtime import (
    NEW,
    USER,
    InstructionCancelled,
    after_unlock,
    caller_queue,
    change,
    coroutine_queue,
    detach,
    issue,
    locked,
    on_end,
    on_wait,
    prepare,
    release_if_stalled,
    run_as_task,
)
from aioflow.serving import running
from aioflow.serving.line import Line
from aioflow.serving.requests import Request, deliver, fail, ring, ring_soon

if TYPE_CHECKING:
    from aioflow.serving.batcher import Batcher

_LONGEST_TIMER = 3600.0


class Turn:
    """Guarded by the session's lock."""

    def __init__(self, batcher: Batcher, place: Hashable, line: Line, root: int = 0) -> None:
        """With a `root`, whoever waits for the instruction of that number waits for this too."""
        self.batcher, self.place, self.line = batcher, place, line
        self.unanswered: dict[Request, None] = {}
        self._answered: list[Request] = []
        self._bell: asyncio.Future[None] | None = None  # while the batch forms
        self._hurried = self._cancelled = False
        self._started = False
        work = batcher.work
        queue = caller_queue if batcher.runs_on_callers_loop else coroutine_queue
        new = prepare(USER, f"batch of {work.name}", self._serve, (), (), (), queue, work.origin)
        # A batch is no one caller's: it has nothing of the one that happened to come first.
        self.instruction = detach(new, Context(), root)

    @property
    def is_cancelled(self) -> bool:
        return self._cancelled or self.instruction.cancelling

    def start(self) -> None:
        """Called outside the lock, on the callers' loop if the function runs there. Repeatable."""
        if self._started:
            return
        self._started = True
        try:
            on_wait(self.instruction, self._hurry)
            if self.batcher.runs_on_callers_loop:
                run_as_task(self.instruction, self._end)
            else:
                on_end(self.instruction, self._end)
                issue(self.instruction)
        except BaseException as error:
            if self.instruction.state == NEW:
                change(self.turn_away, error if isinstance(error, Exception) else None)
                self._end()
            if not isinstance(error, Exception):
                raise

    def wake(self) -> None:
        """Have it look at its line again. Called under the lock."""
        if self._bell is not None:
            after_unlock(partial(ring_soon, [self._bell]))
            self._bell = None

    def cancel(self) -> None:
        change(self.turn_away, None)

    def note_answered(self, requests: list[Request]) -> None:
        def note() -> None:
            self._answered += requests
            for request in requests:
                self.unanswered.pop(request, None)

        locked(note)

    def deliver_answers(self) -> None:
        answered, self._answered = self._answered, []
        deliver(answered)

    async def _serve(self) -> None:
        try:
            if batch := await self._form():
                await running.answer(self, batch)
        except (asyncio.CancelledError, GeneratorExit):
            self.cancel()
            raise
        except BaseException as error:  # such as SystemExit, which no item is to blame for
            if isinstance(error, KeyboardInterrupt) and self.batcher.runs_on_callers_loop:
                self.cancel()  # it is a Ctrl-C, which must reach whoever runs this loop
                raise
            if not (requests := list(self.unanswered)):
                self.cancel()
                raise
            fail(requests, error)
            self.note_answered(requests)
        self._pass_on()

    async def _form(self) -> list[Request]:
        """The next batch, once it is due; empty if all its callers have left."""
        loop = asyncio.get_running_loop()
        while True:
            bell = loop.create_future()
            due = locked(partial(self._take_if_due, bell))
            if isinstance(due, list):
                return due
            # uvloop rounds to the nearest millisecond, so a shorter timer would spin.
            delay = math.ceil(min(due, _LONGEST_TIMER) * 1000) / 1000
            timer = loop.call_later(delay, ring, [bell])
            try:
                await bell
            finally:
                timer.cancel()

    def _take_if_due(self, bell: asyncio.Future[None]) -> list[Request] | float:
        """A batch, or the seconds until one is due."""
        self._bell, line = None, self.line
        if not line or self.is_cancelled:
            return []
        left = line.oldest.arrived + self.batcher.work.settings.max_wait - monotonic()
        overdue = left <= 0 or self._hurried
        if not overdue and not line.has_full_batch:
            self._bell = bell
            return left
        batch = line.take(overdue=overdue)
        self.unanswered = dict.fromkeys(batch)
        self.batcher.tally.note_taken(batch)
        return batch

    def _hurry(self, blocks: bool) -> None:
        """A drain, a reset or the exit waits for it, and should not sit out `max_wait`."""
        self._hurried = True
        self.wake()
        if self.batcher.runs_on_callers_loop:
            release_if_stalled(self.instruction, blocks)

    def turn_away(self, error: BaseException | None) -> None:
        """Fail the waiting requests, once: any that come later are for the next turn."""
        if not self._cancelled and self.batcher.turns.get(self.place) is self:
            after_unlock(partial(self._refuse, self.line.take_all(), error))
        self._cancelled = True

    def _refuse(self, requests: list[Request], error: BaseException | None) -> None:
        name = self.batcher.work.name
        fail(requests, error or InstructionCancelled(f"the batch of {name} was cancelled"))
        deliver(requests)

    def _pass_on(self) -> None:
        if (successor := locked(self._succeed)) is not None:
            successor.start()

    def _succeed(self) -> Turn | None:
        turns = self.batcher.turns
        if turns.get(self.place) is not self:
            return None
        if self.is_cancelled:
            self.turn_away(None)
        if not self.line:
            del turns[self.place]
            return None
        root = max(self.line.oldest.root, self.instruction.root)
        turns[self.place] = successor = Turn(self.batcher, self.place, self.line, root)
        return successor

    def _end(self) -> None:
        """The instruction is done, whether or not it ever ran.

        The last answers go out only now, so that their callers find nothing of the batch left.
        """
        self.cancel()  # harms nothing if the line has been passed on
        self._pass_on()
        unanswered, self.unanswered = list(self.unanswered), {}
        self._refuse(unanswered, None)
        self.deliver_answers()
