"""Splits one large op over the cores, using the pool's idle threads and never more than those."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from functools import partial

from aioflow.runtime.execution.worker import cpu_queue
from aioflow.runtime.session_state import change, scheduler


def parallel_for(piece: Callable[[int], object], count: int) -> None:
    """Call `piece(0)` to `piece(count - 1)`, here and on spare threads; raises the first error."""
    job = _Job(piece, count)
    # A thread that is busy now takes a subtask when it runs out of instructions.
    helpers = min(count, scheduler.pool.cores) - 1
    subtasks = [partial(copy_context().run, job.work) for _ in range(helpers)]
    if subtasks:
        change(_offer, subtasks)
    job.work()
    job.finished.acquire()
    job.piece = None
    for subtask in subtasks:
        try:  # noqa: SIM105 (suppress costs 1 µs)
            cpu_queue.subtasks.remove(subtask)
        except (ValueError, IndexError, RuntimeError):
            pass
    if job.errors:
        raise job.errors.pop(min(job.errors))


def _offer(subtasks: list[Callable[[], None]]) -> None:
    pool = scheduler.pool
    for subtask in subtasks:
        cpu_queue.subtasks.append(subtask)
        if pool.awake - cpu_queue.blocked < pool.cores:
            pool.wake_one(cpu_queue, 0)


class _Job:
    """Shared without a lock: every step is one atomic operation on a deque or a dict."""

    def __init__(self, piece: Callable[[int], object], count: int) -> None:
        self.piece: Callable[[int], object] | None = piece
        self.errors: dict[int, BaseException] = {}
        self.finished = threading.Lock()
        self.finished.acquire()
        self._unclaimed = deque(range(count))
        self._countdown = deque(range(count))

    def work(self) -> None:
        while True:
            try:
                index = self._unclaimed.popleft()
            except IndexError:
                return
            try:
                assert self.piece is not None
                self.piece(index)
            except BaseException as error:
                self.errors[index] = error
            if self._countdown.pop() == 0:
                self.finished.release()
