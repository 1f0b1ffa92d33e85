"""A loader's stream, on which one speculative instruction at a time does all there is to do."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any, Protocol

from aioflow.data.recipe import Stop
from aioflow.runtime import speculation
from aioflow.runtime.context import this_thread
from aioflow.runtime.errors import AioflowError
from aioflow.runtime.instruction import Instruction
from aioflow.runtime.lane import Lane
from aioflow.runtime.ledger import change, ledger
from aioflow.runtime.origin import Origin
from aioflow.runtime.states import NEW, RUNNING

Job = Callable[[Stop], None]
Disturbed = Callable[[BaseException | None], None]


class Leaver(Protocol):
    """A thread or task that has been told to end."""

    def join(self, timeout: float) -> bool: ...


class Post:
    """Any thread may call these; at worst an instruction too many finds nothing to do."""

    def __init__(self, name: str, origin: Origin, *, may_block: bool = False) -> None:
        self._lane = Lane(name, origin)
        self._lane.owner = "loader"
        self._may_block = may_block
        self._issued: dict[Instruction[None], Disturbed] = {}

    @property
    def busy(self) -> bool:
        return bool(self._issued)

    def staff(self, name: str, job: Job, context: Context, disturbed: Disturbed) -> None:
        """See that `job` starts after now. `disturbed` is told if it is stopped or cannot start."""
        for each, owner in self._issued.copy().items():
            if each._state < RUNNING and owner == disturbed:
                return
        new = speculation.prepare(name, partial(_run, job), self._lane, self._lane.origin, context)
        new._waiters = [partial(self._ended, new, disturbed)]
        try:
            self._issued[new] = disturbed
            speculation.issue(new)
        except BaseException:
            if new._state == NEW:
                self._issued.pop(new, None)
            raise

    def pause(self) -> None:
        """A job that is running returns when it next looks at its `stop`."""
        for each in list(self._issued):
            each.cancel()
            speculation.expect_end(each, may_block=self._may_block)

    def tidy(self, name: str, action: Callable[[], None], context: Context) -> None:
        """Run `action` after the job. Nothing cancels it."""
        job = partial(_run, lambda _: action())
        new = speculation.prepare(name, job, self._lane, self._lane.origin, context)
        with contextlib.suppress(AioflowError):  # with no thread, it is left to finalizers
            speculation.issue(new)
            speculation.expect_end(new, may_block=self._may_block)

    def close(self) -> list[Leaver]:
        """Returns the threads that are going to end."""
        workers: list[Leaver] = [*self._lane.workers]
        self._lane.closing = True
        if not ledger.closed:
            change(self._lane.dismiss_if_unused)
        return workers

    def _ended(self, instruction: Instruction[Any], disturbed: Disturbed) -> None:
        self._issued.pop(instruction, None)
        failure = instruction._failure
        if failure is not None and not failure.is_cancellation:
            disturbed(failure.see())
        elif failure is not None or instruction._cancelling:
            disturbed(None)


def _run(job: Job) -> None:
    assert this_thread.worker is not None
    instruction = this_thread.worker.current
    assert instruction is not None
    # The stream is the loader's alone, so its loop can step aside for a dataset's `asyncio.run`.
    loop = asyncio.get_running_loop()
    asyncio._set_running_loop(None)
    try:
        job(lambda: instruction._cancelling)
    finally:
        asyncio._set_running_loop(loop)
