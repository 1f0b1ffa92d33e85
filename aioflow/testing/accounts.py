"""Which instructions and streams belong to a test, for the pytest plugin.

They are told apart by their numbers, not by context variables, so work counts whichever thread or
event loop the test issued it from.
"""

from __future__ import annotations

import gc
import time
from collections.abc import Callable
from typing import NamedTuple

from aioflow.runtime import (
    Node,
    RunQueue,
    block_for_all,
    cancel,
    describe_unseen,
    finish_reset,
    format_line,
    get_options,
    issued_between,
    leave_failures_to_runner,
    limit_exit_wait,
    next_queue_number,
    options_restored,
    scheduler,
    state,
    threads_of,
)

__all__ = ["Account", "Position", "options_restored", "reset_around_pending_work"]


class Position(NamedTuple):
    instruction: int = 0
    queue: int = 0


class Account:
    """Everything made since a test began, less what fixtures of wider scope made meanwhile."""

    def __init__(self, start: Position | None = None) -> None:
        self._start = start or Position()
        self._excluded: list[tuple[Position, Position]] = []

    @classmethod
    def starting_now(cls) -> Account:
        leave_failures_to_runner(scheduler.issued)
        return cls(cls.position())

    def resume(self) -> None:
        """Let drains raise this account's failures again."""
        leave_failures_to_runner(self._start.instruction)

    @staticmethod
    def position() -> Position:
        return Position(scheduler.issued, next_queue_number())

    def exclude_since(self, start: Position | None) -> None:
        start = start or Position()
        self._excluded.append((start, self.position()))
        if start.instruction == state.answered_for:  # none of the test's own work lies before it
            leave_failures_to_runner(scheduler.issued)

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the test's work, by default for as long as exit would."""
        if state.started:
            limit = get_options().shutdown_timeout if timeout is None else timeout
            block_for_all(self._unfinished, limit)

    def take_failures(self) -> str:
        return describe_unseen(
            [each for each in list(scheduler.unseen) if self._owns(0, each.root)]
        )

    def cancel_unfinished(self) -> list[str]:
        """Returns a line about each instruction that was unfinished."""
        unfinished = self._unfinished()
        for each in unfinished:
            cancel(each)
        if unfinished:
            limit_exit_wait()  # a function cannot be cancelled, and may never return
        return [
            f"instruction {each.name!r} is unfinished, issued at {format_line(each.callsite)}"
            for each in unfinished
        ]

    def end_leaks(self, drop_fixture_values: Callable[[], None]) -> str:
        """Cancel unfinished work; returns a report of that and of the streams still open."""
        leaks = self.cancel_unfinished()
        if self._open_queues():
            drop_fixture_values()
        if self._open_queues():
            _wait_for_workers_to_let_go()
            gc.collect()
        queues = sorted(self._open_queues(), key=lambda queue: queue.number)
        leaks += [f"{queue.describe()} is still open" for queue in queues]
        return "\n  ".join(["aioflow: the test leaked", *leaks]) if leaks else ""

    def _unfinished(self) -> list[Node]:
        since_start = issued_between(self._start.instruction, scheduler.issued)
        return [each for each in since_start() if self._owns(0, each.root)]

    def _open_queues(self) -> set[RunQueue]:
        queues = {worker.queue for worker in threads_of()}
        return {
            queue
            for queue in queues
            if queue.named and not queue.closing and self._owns(1, queue.number)
        }

    def _owns(self, field: int, number: int) -> bool:
        return number > self._start[field] and not any(
            start[field] < number <= end[field] for start, end in self._excluded
        )


def _wait_for_workers_to_let_go() -> None:
    """A worker holds a failure for a moment after it has woken the waiter. The traceback leads to
    the test's variables, and so may keep a stream or a graph open."""
    deadline = time.monotonic() + get_options().shutdown_timeout
    while time.monotonic() < deadline and any(
        worker.busy_since and worker.current is None for worker in threads_of()
    ):
        time.sleep(0.001)


def reset_around_pending_work() -> None:
    """A reset that neither waits for nor cancels what wider fixtures keep running."""
    if state.started:
        finish_reset()
