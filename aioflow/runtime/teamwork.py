"""Splits one large op over the cores, using the pool's idle threads and never more than those."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from functools import partial

from aioflow.runtime.lane import cpu_pool
from aioflow.runtime.ledger import flush, ledger, lock


def run_pieces(piece: Callable[[int], object], count: int) -> None:
    """Call `piece(0)` to `piece(count - 1)`, here and on spare threads; raises the first error."""
    job = _Job(piece, count)
    # A thread that is busy now takes a chore when it runs out of instructions.
    chores = [
        partial(copy_context().run, job.work) for _ in range(min(count, ledger.options.cores) - 1)
    ]
    with lock:
        for chore in chores:
            cpu_pool.chores.append(chore)
            if len(ledger.awake) - cpu_pool.blocked < ledger.options.cores:
                cpu_pool.rouse()
    flush()
    job.work()
    job.finished.acquire()
    job.piece = None
    for chore in chores:
        try:  # noqa: SIM105 (suppress costs 1 µs)
            cpu_pool.chores.remove(chore)
        except (ValueError, IndexError, RuntimeError):
            pass
    if job.errors:
        raise job.errors.pop(min(job.errors))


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
