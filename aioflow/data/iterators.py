"""What `for` and `async for` hold. No worker refers to one, so dropping it is noticed."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from typing import Any, Self

from aioflow._platform import drop_our_frames, running_loop
from aioflow.data.feed import END, NOT_YET, Feed
from aioflow.data.posts import Leaver
from aioflow.runtime import (
    IndirectWait,
    ThreadWakeup,
    blocking_section,
    current_worker,
    holding_lock,
    is_closed,
)

_PATIENCE = 1.0  # for workers to end; one in a slower sample ends by itself


class _Handle:
    def __init__(self, feed: Feed, loader: object) -> None:
        self._feed = feed
        self._loader = loader  # which may be owed its workers back

    def __del__(self) -> None:
        if not is_closed():
            self._feed.close()
            join_if_harmless(self._feed.leaving)


class Batches(_Handle):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        feed = self._feed
        try:
            value = feed.take()
            if value is NOT_YET:
                value = _block(feed)
        except Exception as error:
            drop_our_frames(error)
            feed.close()
            _join(feed.leaving)
            raise
        finally:
            del self  # or the traceback of a Ctrl-C would keep the workers
        if value is END:
            _join(feed.leaving)
            raise StopIteration
        return value

    def close(self) -> None:
        """End the workers now, as dropping the iterator does."""
        self._feed.close()
        _join(self._feed.leaving)


class AsyncBatches(_Handle):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        """Cancelling it loses no batch."""
        feed = self._feed
        try:
            await asyncio.sleep(0)  # a loop whose batches are always ready must let others run
            value = feed.take()
            if value is NOT_YET:
                value = await _wait(feed)
        except Exception as error:
            drop_our_frames(error)
            feed.close()
            await _await_ends(feed.leaving)
            raise
        finally:
            del self  # or the traceback of a cancellation would keep the workers
        if value is END:
            await _await_ends(feed.leaving)
            raise StopAsyncIteration
        return value

    async def aclose(self) -> None:
        """End the workers now, as dropping the iterator does, and wait for that."""
        self._feed.close()
        await _await_ends(self._feed.leaving)


def join_if_harmless(workers: list[Leaver]) -> None:
    """For finalizers, which may run on an event loop, on a stream or inside aioflow itself."""
    if not holding_lock() and current_worker() is None and running_loop() is None:
        _join(workers)


def _join(workers: list[Leaver]) -> None:
    deadline = monotonic() + _PATIENCE
    for worker in workers[:]:
        worker.join(deadline - monotonic())
    workers.clear()


async def _await_ends(workers: list[Leaver]) -> None:
    deadline = monotonic() + _PATIENCE
    for worker in workers[:]:
        while not worker.join(0) and monotonic() < deadline:
            await asyncio.sleep(0.001)
    workers.clear()


@contextlib.contextmanager
def _listening(feed: Feed, wakeup: Callable[[], object]) -> Iterator[None]:
    began = monotonic()
    feed.waiters.append(wakeup)
    try:
        yield
    finally:
        feed.waited_seconds += monotonic() - began
        with contextlib.suppress(ValueError):
            feed.waiters.remove(wakeup)


def _block(feed: Feed) -> Any:
    with blocking_section():
        while True:
            wakeup = ThreadWakeup()
            with _listening(feed, wakeup):
                if (value := feed.take()) is not NOT_YET:
                    return value
                with IndirectWait(feed.needs, wakeup) as wait:
                    wait.block(wakeup)


async def _wait(feed: Feed) -> Any:
    loop = asyncio.get_running_loop()
    while True:
        changed = asyncio.Event()
        with _listening(feed, partial(_set_soon, loop, changed)):
            if (value := feed.take()) is not NOT_YET:
                return value
            with IndirectWait(feed.needs, changed.set):
                await changed.wait()


def _set_soon(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(event.set)
