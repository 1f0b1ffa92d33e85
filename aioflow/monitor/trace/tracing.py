"""`af.trace_to`: a timeline of the instructions that run, for Perfetto or chrome://tracing."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from time import monotonic
from typing import BinaryIO, Self

from aioflow._platform import running_loop
from aioflow.monitor.trace import chrome
from aioflow.monitor.trace.recorder import COROUTINE_ROW, Chunk, Recorder
from aioflow.runtime import (
    Batch,
    block_for_all,
    current_node,
    get_options,
    hooks,
    issued_between,
    scheduler,
    state,
    threads_of,
    type_name,
    wait_for_all,
)

_lock = threading.RLock()  # guards the two below; held while a trace is written
_open: list[Trace] = []
_recorder: Recorder | None = None  # shared by the open traces


def trace_to(path: str | os.PathLike[str]) -> Trace:
    """Record what runs on every stream during a `with` or `async with` block.

    Leaving normally waits for the work issued in the block, for as long as some of it keeps
    finishing; a plain `with` on an event loop does not wait. The file is written however the block
    ends, and holds the latest 200,000 instructions. Tracing cancels nothing.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"trace_to: expected the path of a file, not {type_name(path)}")
    return Trace(os.fspath(path))


class Trace:
    def __init__(self, path: str) -> None:
        self.path = path
        self._file: BinaryIO | None = None
        self._since = 0.0
        self._issued_before = 0

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None:
            self.save_or_complain()
            return
        try:
            if running_loop() is None:
                self._wait_for_work()
        finally:
            self.save()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is None and current_node() is None:
                await self._await_work()
        finally:
            save = self.save if kind is None else self.save_or_complain
            await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, save))

    def start(self) -> None:
        """The file is opened now, so that a bad path fails before the work and not after it."""
        global _recorder
        get_options()
        with _lock:
            if self._file is not None:
                raise RuntimeError(f"trace_to: the trace to {self.path} is already recording")
            self._file = _open_with_empty_trace(self.path)
            self._since, self._issued_before = monotonic(), scheduler.issued
            _open.append(self)
            _recorder = _recorder or Recorder()
            hooks.tracer, hooks.device_tracer = _recorder.record, _recorder.record_on_device

    def abandon(self) -> None:
        """Close the file unwritten."""
        if self._file is not None:
            self._file.close()
            self._file = None

    def save(self) -> None:
        """Stop recording and write the file, unless that has been done."""
        with _lock:
            file, recorder, self._file = self._file, _recorder, None
            if file is None or recorder is None:
                return
            _open.remove(self)
            if not _open:
                _stop_recording()
            with file:
                self._write(file, recorder)

    def save_or_complain(self) -> None:
        """For when an error would hide a more important one, or has nobody to reach."""
        try:
            self.save()
        except OSError as error:
            with contextlib.suppress(AttributeError, OSError, ValueError):
                sys.stderr.write(f"aioflow: could not write {self.path!r}: {error.strerror}\n")

    def _write(self, file: BinaryIO, recorder: Recorder) -> None:
        recording = recorder.since(self._since, _unfinished())
        if file.seekable():
            file.seek(0)
        file.write(chrome.opening(truncated=recording.truncated))
        try:
            for batch in chrome.events(recording, self._since):
                file.write(batch)
        finally:  # after Ctrl-C here, what was written is still a valid trace
            file.write(chrome.CLOSING)

    def _wait_for_work(self) -> None:
        work = issued_between(self._issued_before, scheduler.issued)
        for patience in _while_shrinking(work):
            block_for_all(work, patience)

    async def _await_work(self) -> None:
        work = issued_between(self._issued_before, scheduler.issued)
        for patience in _while_shrinking(work):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await wait_for_all(work)


def _while_shrinking(work: Batch) -> Iterator[float]:
    """Yields how long to wait. The work may need what follows the block, so never for good."""
    left = sys.maxsize
    while 0 < (still_left := len(work())) < left:
        left = still_left
        yield get_options().stall_timeout


def _open_with_empty_trace(path: str) -> BinaryIO:
    """So that even a process that is killed leaves valid JSON."""
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(open(path, "wb"))
        if file.seekable():
            file.write(b'{"traceEvents":[]}\n')
            file.flush()
        on_failure.pop_all()
    return file


def _unfinished() -> Chunk:
    """What is still running is often what the reader is looking for."""
    chunk = Chunk()
    for coroutine, began in state.tasks.copy().items():
        chunk.add(coroutine, COROUTINE_ROW, "unfinished", began, monotonic())
    for worker in threads_of():
        if (current := worker.current) is not None:
            chunk.add(current, worker.slot, "unfinished", worker.since, monotonic())
    return chunk


def _stop_recording() -> None:
    global _recorder
    hooks.tracer = hooks.device_tracer = _recorder = None


def _save_all() -> None:
    for trace in list(_open):
        trace.save_or_complain()


def _leave_to_parent() -> None:
    global _lock
    _lock = threading.RLock()
    _stop_recording()
    while _open:
        _open.pop().abandon()


hooks.closed.append(_save_all)
hooks.forked.append(_leave_to_parent)
