"""Events that mark how far one CUDA stream has been given work.

Recording one costs about as much as a launch, so there is none for most instructions: a fence
covers every launch before it, and is made only when someone needs one.
"""

from __future__ import annotations

import threading
from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple

import cupy

from aioflow.devices.cuda import faults

if TYPE_CHECKING:
    from aioflow.devices.cuda.device import Gpu

_NOT_READY = 600


class Fence(NamedTuple):
    through: int  # how many of the stream's launches precede it
    event: Any


class Fences:
    """Used by the stream's thread, its watcher and other streams' threads, under its own lock."""

    def __init__(self, gpu: Gpu, stream: Any) -> None:
        self.covered = 0
        self._completed = 0
        self._gpu = gpu
        self._stream = stream
        self._lock = threading.RLock()
        self._recorded: deque[Fence] = deque()
        self._spare_events: list[Any] = []

    def covering(self, launch: int | None, launched: int) -> Fence | None:
        """The earliest fence after `launch` (of `launched` so far), or None if that is complete.

        With no `launch` it is a new one, after whatever the stream has been given.
        """
        with self._lock:
            if self._stream is None or (launch is not None and launch <= self._completed):
                return None
            for fence in self._recorded:
                if launch is not None and fence.through >= launch:
                    return fence
            faults.retry_transient_errors(self._record_spare_event)
            self.covered = max(self.covered, launched)
            self._recorded.append(Fence(self.covered, self._spare_events.pop()))
            return self._recorded[-1]

    def _record_spare_event(self) -> None:
        with self._gpu._current():
            if not self._spare_events:
                # Waiting for a blocking event sleeps; for the default kind it spins.
                self._spare_events.append(cupy.cuda.Event(block=True, disable_timing=True))
            self._spare_events[-1].record(self._stream)

    def query_completed(self) -> int:
        """The launches that the device is known to have completed. It does not wait."""
        through = 0
        with self._lock:
            for fence in self._recorded:
                # Not `Event.done`, which is False for ever after a fault.
                status = cupy.cuda.runtime.eventQuery(fence.event.ptr)
                if status == _NOT_READY:
                    break
                if status:
                    raise cupy.cuda.runtime.CUDARuntimeError(status)
                through = fence.through
        return through

    def recycle(self, through: int) -> None:
        """Make the events of completed fences reusable. That is safe for a thread that still holds
        one: it then waits for a later point of the same stream."""
        with self._lock:
            self._completed = max(self._completed, through)
            while self._recorded and self._recorded[0].through <= through:
                self._spare_events.append(self._recorded.popleft().event)

    def close(self) -> None:
        with self._lock:
            self._stream = None
            self._recorded.clear()
            self._spare_events.clear()
