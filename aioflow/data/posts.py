"""A loader's stream, on which one background instruction at a time does all there is to do."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Protocol

from aioflow.data.recipe import Stop
from aioflow.runtime import (
    NEW,
    RUNNING,
    AioflowError,
    Callsite,
    Node,
    cancel,
    close_queue,
    current_node,
    expect_end,
    issue_unthrottled,
    new_queue,
    on_end,
    prepare_background,
    threads_of,
)

Job = Callable[[Stop], None]
Disturbed = Callable[[BaseException | None], None]


class Leaver(Protocol):
    """A thread or task that has been told to end."""

    def join(self, timeout: float) -> bool: ...


class Post:
    """Any thread may call these; at worst an instruction too many finds nothing to do."""

    def __init__(self, name: str, origin: Callsite, *, may_block: bool = False) -> None:
        self._queue = new_queue(name, origin, owner="loader")
        self._may_block = may_block
        self._issued: dict[Node, Disturbed] = {}

    @property
    def busy(self) -> bool:
        return bool(self._issued)

    def instructions(self) -> list[Node]:
        return list(self._issued)

    def staff(self, name: str, job: Job, context: Context, disturbed: Disturbed) -> None:
        """See that `job` starts after now. `disturbed` is told if it is stopped or cannot start."""
        for each, owner in self._issued.copy().items():
            if each.state < RUNNING and owner == disturbed:
                return
        new = prepare_background(
            name, partial(_run, job), self._queue, self._queue.callsite, context
        )
        on_end(new, partial(self._ended, new, disturbed))
        try:
            self._issued[new] = disturbed
            issue_unthrottled(new)
        except BaseException:
            if new.state == NEW:
                self._issued.pop(new, None)
            raise

    def pause(self) -> None:
        """A job that is running returns when it next looks at its `stop`."""
        for each in list(self._issued):
            cancel(each)
            expect_end(each, may_block=self._may_block)

    def tidy(self, name: str, action: Callable[[], None], context: Context) -> None:
        """Run `action` after the job. Nothing cancels it."""
        job = partial(_run, lambda _: action())
        new = prepare_background(name, job, self._queue, self._queue.callsite, context)
        with contextlib.suppress(AioflowError):  # with no thread, it is left to finalizers
            issue_unthrottled(new)
            expect_end(new, may_block=self._may_block)

    def close(self) -> list[Leaver]:
        """Returns the threads that are going to end."""
        workers: list[Leaver] = [*threads_of(self._queue)]
        close_queue(self._queue)
        return workers

    def _ended(self, instruction: Node, disturbed: Disturbed) -> None:
        self._issued.pop(instruction, None)
        failure = instruction.failure
        if failure is not None and not failure.is_cancellation:
            disturbed(failure.see())
        elif failure is not None or instruction.cancelling:
            disturbed(None)


def _run(job: Job) -> None:
    node = current_node()
    assert node is not None
    job(lambda: node.cancelling)
