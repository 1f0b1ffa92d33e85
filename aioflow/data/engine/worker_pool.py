"""A stage's threads, and the process that each may have. A loader can keep them between epochs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextvars import Context
from typing import TYPE_CHECKING, Any

from aioflow.data.engine.worker import Joinable, Stop, WorkerThread
from aioflow.runtime import Callsite

if TYPE_CHECKING:
    from aioflow.data.processes import WorkerProcess

open_pools: weakref.WeakValueDictionary[int, WorkerPool] = weakref.WeakValueDictionary()


class WorkerPool:
    """Threads and processes start on first use, and again after a pause."""

    def __init__(
        self, name: str, callsite: Callsite, owner: str, size: int, *, may_block: bool = False
    ) -> None:
        self.threads = [
            WorkerThread(name, callsite, owner, may_block=may_block) for _ in range(size)
        ]
        self.has_processes = self.closed = False
        self._processes: list[WorkerProcess | None] = [None] * size  # each set by its own thread
        open_pools[id(self)] = self

    def use_processes(self, owner: str, name: str, function: Callable[..., Iterable[Any]]) -> None:
        """Give each thread a process that calls `function`. The names are for messages."""
        from aioflow.data.processes import ProcessFactory  # threads need none of its imports

        self._factory = ProcessFactory(owner, name, function)
        self.has_processes = True

    def process(self, number: int, stop: Stop) -> WorkerProcess:
        """Called by the thread with that number."""
        process = self._processes[number]
        if process is None or process.dismissed:
            process = self._processes[number] = self._factory.new_process()
        process.start(stop)
        return process

    def pids(self) -> list[int]:
        return [pid for each in self._processes if each and (pid := each.pid)]

    def pause(self) -> None:
        for thread in self.threads:
            thread.pause()
        for thread, process in zip(self.threads, self._processes, strict=True):
            if process is not None and not process.dismissed:
                process.dismiss()
                thread.clean_up("end a worker process", process.end, Context())
        if self.has_processes:
            self._factory.drop_pickle()

    def close(self) -> list[Joinable]:
        """Returns the threads that are going to end."""
        self.closed = True
        open_pools.pop(id(self), None)
        self.pause()
        return [each for thread in self.threads for each in thread.close()]

    def disown(self) -> None:
        """In a forked child."""
        self.closed = True
        for process in self._processes:
            if process is not None:
                process.disown()
        self.threads, self._processes = [], []
