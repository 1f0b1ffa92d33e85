"""`af.trace_to`: a timeline of the instructions that run, for Perfetto or chrome://tracing."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import BinaryIO, Self

from aioflow._platform import running_loop
from aioflow.monitor.trace import chrome
from aioflow.monitor.trace.capture import Capture
from aioflow.runtime import (
    Batch,
    block_for_all,
    current_node,
    get_options,
    hooks,
    issued_between,
    scheduler,
    type_name,
    wait_for_all,
)

_lock = threading.RLock()  # guards `_open`, and is held while a trace is written
_open: list[Trace] = []


def trace_to(path: str | os.PathLike[str]) -> Trace:
    """Record what runs on every stream during a `with` or `async with` block.

    Leaving normally waits for the work issued in the block, for as long as some of it keeps
    finishing within `stall_timeout`. On an event loop a plain `with` does not wait, and writes on
    the loop; `async with` does both without blocking it.

    The file is opened at the start and written however the block ends; a process that is killed
    leaves an empty, valid trace. It holds the latest 200,000 instructions. Traces may nest, and
    cancel nothing. GPU spans come from CUDA events, which are recorded only while tracing.

    A full trace takes 15 MB of memory and another 40 MB while it is written, and makes an 80 MB
    file.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"trace_to: expected the path of a file, not {type_name(path)}")
    return Trace(os.fspath(path))


class Trace:
    def __init__(self, path: str) -> None:
        self.path = path
        self._file: BinaryIO | None = None
        self._capture = Capture()
        self._issued_before = 0

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None:
            self.save_or_warn()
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
            save = self.save if kind is None else self.save_or_warn
            await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, save))

    def start(self, backdate: float = 0.0) -> None:
        """Open the file, so that a bad path fails before the work, and begin recording.

        Times count from `backdate` seconds ago, which lets the traces of several ranks line up.
        """
        get_options()  # starts the session, whose exit saves the trace
        with _lock:
            if self._file is not None:
                raise RuntimeError(f"trace_to: the trace to {self.path} is already recording")
            self._file = _open_with_empty_trace(self.path)
            self._issued_before = scheduler.issued
            _open.append(self)
            self._capture.start(backdate)

    def abandon(self) -> None:
        """Close the file unwritten."""
        if self._file is not None:
            self._file.close()
            self._file = None

    def save(self) -> None:
        """Stop recording and write the file, unless that has been done."""
        with _lock:
            file, self._file = self._file, None
            if file is None:
                return
            _open.remove(self)
            with file:
                recording = self._capture.stop()
                if file.seekable():
                    file.seek(0)
                chrome.write(recording, file.write)

    def save_or_warn(self) -> None:
        """For when an error would hide a more important one, or has nobody to reach."""
        try:
            self.save()
        except OSError as error:
            with contextlib.suppress(AttributeError, OSError, ValueError):
                sys.stderr.write(f"aioflow: could not write {self.path!r}: {error.strerror}\n")

    def _wait_for_work(self) -> None:
        work = issued_between(self._issued_before, scheduler.issued)
        for timeout in _while_shrinking(work):
            block_for_all(work, timeout)

    async def _await_work(self) -> None:
        work = issued_between(self._issued_before, scheduler.issued)
        for timeout in _while_shrinking(work):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await wait_for_all(work)


def _while_shrinking(work: Batch) -> Iterator[float]:
    """Yields timeouts while work keeps finishing. The rest may need what follows the block."""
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


def _save_all() -> None:
    for trace in list(_open):
        trace.save_or_warn()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    while _open:
        _open.pop().abandon()


hooks.closed.append(_save_all)
hooks.forked.append(_after_fork)
