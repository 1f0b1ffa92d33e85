"""The streams and memory that one graph owns. They are freed when this object is."""

from __future__ import annotations

import threading

from aioflow.devices import CPU, Device
from aioflow.graphs.execution.workspaces import Workspaces
from aioflow.runtime import (
    Callsite,
    RunQueue,
    close_and_join,
    close_queue,
    current_stream,
    get_options,
    new_queue,
    queue_of,
    scheduler,
)

GPU_STREAMS = 4


class Resources:
    def __init__(self, name: str, callsite: Callsite) -> None:
        self.workspaces = Workspaces()
        self.numpy_microseconds = 0.0  # an estimate of what its calls have spent in NumPy
        self.compile_lock = threading.RLock()
        self._name, self._callsite = name, callsite
        self._streams: dict[tuple[str, int], RunQueue] = {}

    def queue(self, device: Device, branch: int) -> RunQueue:
        """Where a task of this branch runs."""
        stream = current_stream()
        if stream is not None and stream.device is device:
            return queue_of(stream)
        key = device.name, 0 if device is CPU else branch % GPU_STREAMS
        queue = self._streams.get(key)
        if queue is None:
            name = self._name if device is CPU else f"{self._name}-{device}-{key[1]}"
            # On the CPU it is a pool, which takes a further thread when a second task is ready.
            own = new_queue(
                name, self._callsite, device is CPU, device._new_launcher, owner="graph"
            )
            queue = self._streams.setdefault(key, own)
        # However many graphs are alive, half of the threads are left for other uses.
        if not queue.workers and 2 * scheduler.pool.thread_count() >= get_options().max_threads:
            return device._queue
        return queue

    @property
    def threads(self) -> int:
        return sum(len(each.workers) for each in list(self._streams.values()))

    def close(self) -> None:
        for queue in list(self._streams.values()):
            close_and_join(queue)
        self.workspaces.closed = True
        self.workspaces.clear()

    def __del__(self) -> None:
        for queue in self._streams.values():
            close_queue(queue)
