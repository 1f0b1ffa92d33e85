"""Limits BLAS's threads, so that all busy streams together use no more threads than cores.

The thread count of a BLAS library is global, so it is lowered only while streams are busy and
put back as it was when they fall idle.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from threadpoolctl import ThreadpoolController

from aioflow.runtime import get_options, hold_while_forking, scheduler


class _Limiter:
    """Used on streams' threads only, and guarded by its own lock."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.limit: int | None = None
        self.serial_users = 0
        self._libraries: list[Any] = []
        self._lowered: list[tuple[Any, int]] = []
        self._modules_when_scanned = 0
        self.most_threads = sys.maxsize  # of any library, when not lowered

    def wanted(self) -> int | None:
        busy = scheduler.pool.awake
        if self.serial_users:
            return 1
        if not busy:
            return None
        share = max(get_options().cores // busy, 1)
        return share if share < self.most_threads else None

    def update(self) -> None:
        with self.lock:
            limit = self.wanted()
            if limit == self.limit:
                return
            self.restore()
            if limit is not None:
                self._lower(limit)

    def restore(self) -> None:
        while self._lowered:
            library, threads = self._lowered.pop()
            _set_threads(library, threads)
        self.limit = None

    def _lower(self, limit: int) -> None:
        if len(sys.modules) != self._modules_when_scanned:  # an import may have brought a library
            self._libraries = ThreadpoolController().select(user_api="blas").lib_controllers
            self._modules_when_scanned = len(sys.modules)
        counts = [(library, library.num_threads or 1) for library in self._libraries]
        self.most_threads = max([2, *(threads for _, threads in counts)])
        for library, threads in counts:
            if threads > limit:
                self._lowered.append((library, threads))
                _set_threads(library, limit)
        self.limit = limit


def _set_threads(library: Any, threads: int) -> None:
    library.set_num_threads(threads)
    # Since 3.8, threadpoolctl ignores all threads but the first to set a limit, until it lets go.
    if hasattr(library, "clear_controlling_thread"):
        library.clear_controlling_thread()


_limiter = _Limiter()
# Scanning for BLAS libraries takes the dynamic loader's lock, which a child must not inherit held.
hold_while_forking(_limiter.lock)


def share_cores() -> None:
    """Called by a stream when it wakes, when it falls idle and every so often in between."""
    if _limiter.wanted() != _limiter.limit:
        _limiter.update()


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    with _limiter.lock:
        _limiter.serial_users += 1
    try:
        share_cores()
        yield
    finally:
        with _limiter.lock:
            _limiter.serial_users -= 1


def reset_after_fork() -> None:
    """In a forked child no stream is busy."""
    _limiter.serial_users = 0
    _limiter.restore()
