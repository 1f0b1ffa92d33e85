"""A worker's thread. What it runs is background work, which no drain waits for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Protocol

from aioflow.runtime import (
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

Stop = Callable[[], bool]  # whether the worker has been told to stop
Ended = Callable[[bool, BaseException | None], None]  # whether it ran; an error that prevented it


class Joinable(Protocol):
    """A thread or task that has been told to end."""

    def join(self, timeout: float) -> bool: ...


class WorkerThread:
    """Starts on first use, and again after a reset. Any thread may call these."""

    def __init__(self, name: str, callsite: Callsite, owner: str, *, may_block: bool) -> None:
        """If it `may_block` on input that need never come, a reset waits for it only briefly."""
        self._queue = new_queue(name, callsite, owner=owner)
        self._may_block = may_block
        self._issued: dict[Node, None] = {}  # shared without a lock, in single operations

    def instructions(self) -> list[Node]:
        return list(self._issued)

    def start(
        self, name: str, work: Callable[[Stop], None], context: Context, cut_short: Ended
    ) -> None:
        """Run `work` as an instruction. `cut_short` is called if that is cancelled or fails."""
        began: list[bool] = []

        def run() -> None:
            node = current_node()
            assert node is not None
            began.append(True)
            work(lambda: node.cancelling)

        new = prepare_background(name, run, self._queue, self._queue.callsite, context)
        on_end(new, partial(self._ended, new, began, cut_short))
        self._issued[new] = None
        try:
            issue_unthrottled(new)
        except AioflowError as refusal:
            del self._issued[new]
            cut_short(False, refusal)

    def pause(self) -> None:
        """Work that is running returns when it next looks at its `stop`."""
        for each in list(self._issued):
            cancel(each)
            expect_end(each, may_block=self._may_block)

    def clean_up(self, name: str, action: Callable[[], None], context: Context) -> None:
        """Run `action` after the current work. Nothing cancels it."""
        new = prepare_background(name, action, self._queue, self._queue.callsite, context)
        with contextlib.suppress(AioflowError):  # with no thread, it is left to finalizers
            issue_unthrottled(new)
            expect_end(new, may_block=self._may_block)

    def close(self) -> list[Joinable]:
        """Returns the threads that are going to end."""
        threads: list[Joinable] = [*threads_of(self._queue)]
        close_queue(self._queue)
        return threads

    def _ended(self, instruction: Node, began: list[bool], cut_short: Ended) -> None:
        self._issued.pop(instruction, None)
        failure = instruction.failure
        if failure is not None and not failure.is_cancellation:
            cut_short(bool(began), failure.see())
        elif failure is not None or instruction.cancelling:
            cut_short(bool(began), None)
