"""Turns the recorder on while any trace is open. Traces may overlap, and then share it."""

from __future__ import annotations

import threading
from time import monotonic

from aioflow.monitor.trace.recorder import COROUTINE_ROW, Chunk, Recorder, Recording
from aioflow.runtime import hooks, state, threads_of

_lock = threading.RLock()  # guards the two below, and the tracers in `hooks`
_active: set[Capture] = set()
_recorder: Recorder | None = None


class Capture:
    """One trace's interval of time."""

    def start(self, backdate: float = 0.0) -> None:
        """Times in the trace count from `backdate` seconds ago."""
        with _lock:
            self._recorder = _recorder or Recorder()
            self._began = monotonic() - backdate
            _active.add(self)
            _install(self._recorder)

    def stop(self) -> Recording:
        """What ran since `start`, or is still running."""
        with _lock:
            _active.discard(self)
            if not _active:
                _install(None)
        recorder = self._recorder
        del self._recorder
        return recorder.since(self._began, _unfinished())


def _install(recorder: Recorder | None) -> None:
    global _recorder
    _recorder = recorder
    hooks.tracer = None if recorder is None else recorder.record
    hooks.device_tracer = None if recorder is None else recorder.record_on_device


def _unfinished() -> Chunk:
    """Spans for what is still running, which is often what the reader is looking for."""
    chunk = Chunk()
    for coroutine, began in state.tasks.copy().items():
        chunk.add(coroutine, COROUTINE_ROW, "unfinished", began, monotonic())
    for worker in threads_of():
        if (current := worker.current) is not None:
            chunk.add(current, worker.slot, "unfinished", worker.since, monotonic())
    return chunk


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _active.clear()
    _install(None)


hooks.forked.append(_after_fork)
