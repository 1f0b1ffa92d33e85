"""The caller's end of a stream of values, for `@af.streaming` and `af.iterate`."""

from __future__ import annotations

import asyncio
import weakref
from collections import deque
from collections.abc import Generator
from contextvars import Context
from functools import partial
from typing import Any, Generic, Self, TypeVar

from aioflow._platform import has_raised, running_loop
from aioflow.runtime import IndirectWait, InstructionCancelled, InstructionError, Node, current_node
from aioflow.serving.core.calls import Call, wake, wake_threadsafe

Value = TypeVar("Value", covariant=True)

_READS_BETWEEN_YIELDS = 64
_CONTROL_FLOW_ERRORS = StopIteration, StopAsyncIteration, GeneratorExit, asyncio.CancelledError


class Source(Call):
    """A call that gives many values. It must not refer to its reader: dropping that ends it.

    The producer appends to `values` and sets `started` and `ended`, then notifies `waiter`. The
    reader sets `waiter`, then looks at those again. So neither needs a lock.
    """

    __slots__ = ("name", "started", "values")

    def __init__(self, name: str, owner: tuple[Any, ...], item: Any) -> None:
        super().__init__(owner, item)
        self.name = name
        self.values: deque[Any] = deque()
        self.started = False  # from now on it cannot be refused

    async def open(self) -> None:
        """Ask for the values."""
        raise NotImplementedError

    def request_more(self) -> None:
        """The reader has taken a value, or is about to wait for one."""
        raise NotImplementedError

    def leave(self) -> None:
        """The reader has gone. From any thread, even in a finalizer."""
        raise NotImplementedError

    async def wait_until_closed(self) -> None:
        """What `aclose` waits for after leaving."""

    def producers(self) -> list[Node]:
        """The instructions that the reader is waiting for. Called under the lock."""
        raise NotImplementedError


class Reader(Generic[Value]):
    """An async iterator over one request's values. Like an async generator, it is read once.

    Nothing happens until it is first read, awaited or entered. Awaiting or entering it returns it
    once the request has started, after which it cannot be refused. The request ends when the reader
    is closed or dropped, when a read is cancelled or times out, and when the task that is
    reading it is cancelled or raises. After those last, a read raises `af.InstructionCancelled`.
    """

    __slots__ = (
        "__weakref__",
        "_busy",
        "_closed",
        "_lost",
        "_opened",
        "_reads",
        "_source",
        "_task",
        "_watch",
    )

    def __init__(self, source: Source) -> None:
        self._source = source
        self._opened = self._closed = self._busy = False
        self._lost: str | None = None  # why it closed, if a later read must not look like its end
        self._reads = 0
        self._task: weakref.ref[asyncio.Task[Any]] | None = None  # the last to have waited
        self._watch = partial(_close_if_unfinished, weakref.ref(self))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Value:
        source = self._source
        self._reads += 1
        if not source.values or self._busy or not self._reads % _READS_BETWEEN_YIELDS:
            await self._wait(for_value=True)
            if not source.values:
                self._close()
                if self._lost is not None:
                    raise InstructionCancelled(f"the stream of {source.name} ended {self._lost}")
                source.raise_if_failed()
                raise StopAsyncIteration
        value: Value = source.values.popleft()
        source.request_more()
        return value

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._wait(for_value=False)
        if not self._source.started:
            self._close()
            self._source.raise_if_failed()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Exception):
            await self.aclose()
        else:
            self._close()

    async def aclose(self) -> None:
        """End the request, and drop the values that have not been read."""
        self._close()
        self._source.error = self._lost = None
        if (waiter := self._source.waiter) is not None:  # another task is reading
            wake_threadsafe([waiter])
        await self._source.wait_until_closed()

    def __del__(self) -> None:
        self._close()

    def __repr__(self) -> str:
        return f"<Reader of {self._source.name}{' closed' if self._closed else ''}>"

    async def _wait(self, *, for_value: bool) -> None:
        source = self._source
        if self._busy:
            raise RuntimeError(f"another task is already reading this stream of {source.name}")
        if self._closed:
            return
        self._busy = True
        try:
            self._watch_task(asyncio.current_task())
            if not self._opened:
                self._opened = True
                await source.open()
            elif for_value and source.values:
                await asyncio.sleep(0)  # a producer that stays ahead must not starve the loop
            while not self._closed:
                waiter = source.waiter = asyncio.get_running_loop().create_future()
                if source.ended or (source.values if for_value else source.started):
                    break
                source.request_more()
                if current_node() is None:
                    await waiter
                else:
                    with IndirectWait(source.producers, partial(wake, [waiter])):
                        await waiter
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and not self._closed:
                self._lost = "when a read of it was cancelled or timed out"
            self._close()
            raise
        finally:
            self._busy, source.waiter = False, None

    def _close(self) -> None:
        if not self._closed:
            self._closed = True
            source, self._source.values = self._source, deque(maxlen=0)
            self._watch_task(None)
            if self._opened:
                source.leave()

    def _watch_task(self, task: asyncio.Task[Any] | None) -> None:
        """Close if `task` is cancelled or raises: its traceback could delay `__del__` for good."""
        watched = None if self._task is None else self._task()
        if task is not watched:
            # A task may be touched only on its own loop. Elsewhere the callback stays, harmlessly.
            if watched is not None and watched.get_loop() is running_loop():
                watched.remove_done_callback(self._watch)
            self._task = None if task is None else weakref.ref(task)
            if task is not None:
                task.add_done_callback(self._watch, context=Context())

    def _reader_ended(self, task: asyncio.Task[Any]) -> None:
        if (task.cancelled() or has_raised(task)) and self._task and self._task() is task:
            how = "was cancelled" if task.cancelled() else "raised"
            self._lost = f"when the task reading it {how}"
            self._close()


def wrap_control_flow(name: str, error: BaseException) -> BaseException:
    """`error`, wrapped if it would silently end the caller's loop or task."""
    if not isinstance(error, _CONTROL_FLOW_ERRORS):
        return error
    wrapped = InstructionError(f"{name} raised {error!r}")
    wrapped.__cause__ = error
    return wrapped


def _close_if_unfinished(reader: weakref.ref[Reader[Any]], task: asyncio.Task[Any]) -> None:
    if (living := reader()) is not None:
        living._reader_ended(task)  # noqa: SLF001
