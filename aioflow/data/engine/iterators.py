"""What `for` and `async for` hold. No worker refers to one, so dropping it is noticed."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from typing import Any, Self

from aioflow._platform import drop_our_frames, running_loop
from aioflow.data.engine.run import END, NOT_YET, Run
from aioflow.data.engine.worker import Joinable
from aioflow.runtime import (
    IndirectWait,
    ThreadWakeup,
    blocking_section,
    current_worker,
    holding_lock,
    is_closed,
)

_JOIN_TIMEOUT = 1.0  # for workers to end; one in a slower item ends by itself


class _Handle:
    def __init__(self, run: Run, owner: object) -> None:
        self._run = run
        self._owner = owner  # a loader may be owed its workers back
        run.start()
        run.consumer.note(1, False)

    def __del__(self) -> None:
        if not is_closed():
            self._run.close()
            join_if_harmless(self._run.ending)


class Results(_Handle):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        run = self._run
        try:
            value = run.take()
            if value is NOT_YET:
                value = _block(run)
        except Exception as error:
            drop_our_frames(error)
            run.close()
            _join(run.ending)
            raise
        finally:
            del self  # or the traceback of a Ctrl-C would keep the workers
        if value is END:
            _join(run.ending)
            raise StopIteration
        return value

    def close(self) -> None:
        """End the workers now, as dropping the iterator does."""
        self._run.close()
        _join(self._run.ending)


class AsyncResults(_Handle):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        """Cancelling it loses no result."""
        run = self._run
        try:
            await asyncio.sleep(0)  # a loop whose results are always ready must let others run
            value = run.take()
            if value is NOT_YET:
                value = await _wait(run)
        except Exception as error:
            drop_our_frames(error)
            run.close()
            await _await_ends(run.ending)
            raise
        finally:
            del self  # or the traceback of a cancellation would keep the workers
        if value is END:
            await _await_ends(run.ending)
            raise StopAsyncIteration
        return value

    async def aclose(self) -> None:
        """End the workers now, as dropping the iterator does, and wait for that."""
        self._run.close()
        await _await_ends(self._run.ending)


def join_if_harmless(workers: list[Joinable]) -> None:
    """For finalizers, which may run on an event loop, on a stream or inside aioflow itself."""
    if not holding_lock() and current_worker() is None and running_loop() is None:
        _join(workers)


def _join(workers: list[Joinable]) -> None:
    deadline = monotonic() + _JOIN_TIMEOUT
    for worker in workers[:]:
        worker.join(deadline - monotonic())
    workers.clear()


async def _await_ends(workers: list[Joinable]) -> None:
    deadline = monotonic() + _JOIN_TIMEOUT
    for worker in workers[:]:
        while not worker.join(0) and monotonic() < deadline:
            await asyncio.sleep(0.001)
    workers.clear()


@contextlib.contextmanager
def _listening(run: Run, wakeup: Callable[[], object]) -> Iterator[None]:
    run.consumer.note(0, False)
    run.waiters.append(wakeup)
    try:
        yield
    finally:
        run.consumer.note(1, False)
        with contextlib.suppress(ValueError):
            run.waiters.remove(wakeup)


def _block(run: Run) -> Any:
    with blocking_section():
        while True:
            wakeup = ThreadWakeup()
            with _listening(run, wakeup):
                if (value := run.take()) is not NOT_YET:
                    return value
                with IndirectWait(run.needs, wakeup) as wait:
                    wait.block(wakeup)


async def _wait(run: Run) -> Any:
    loop = asyncio.get_running_loop()
    while True:
        changed = asyncio.Event()
        with _listening(run, partial(_set_soon, loop, changed)):
            if (value := run.take()) is not NOT_YET:
                return value
            with IndirectWait(run.needs, changed.set):
                await changed.wait()


def _set_soon(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(event.set)
