"""`af.Stream`: a dedicated thread that users can send work to."""

from __future__ import annotations

import itertools
from typing import Any, Self

from aioflow.runtime.context import EnteredStream, entered_stream
from aioflow.runtime.core.run_queue import RunQueue
from aioflow.runtime.errors import type_name
from aioflow.runtime.execution.worker import new_queue, threads_of
from aioflow.runtime.generator_scope import Boundary, entering_generator
from aioflow.runtime.issuing import queue_of
from aioflow.runtime.lifecycle.hooks import hooks
from aioflow.runtime.operations import close_queue
from aioflow.runtime.session_state import (
    capture_callsite,
    get_options,
    holding_lock,
    locked,
    scheduler,
)

_numbers = itertools.count(1)
_CLOSE_TIMEOUT = 2.0


class Stream:
    """One thread running one uvloop loop, started on first use.

    Its instructions start in issue order as they become ready; one that waits holds up no other.
    `with stream:` makes it current for this asyncio task alone, and in an async generator not for
    the consumer.
    """

    __slots__ = ("__weakref__", "_pool", "_queue", "device", "name")

    def __init__(self, device: Any = "cpu", name: str | None = None) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"Stream: name must be a string, not {type_name(name)}")
        get_options()
        self.device = hooks.find_device(device)
        self.name = f"stream-{next(_numbers)}" if name is None else name
        # Instructions and the thread hold the queue, not this handle, so dropping it is noticed.
        launcher = self.device._new_launcher
        self._pool: RunQueue | None = None  # see `pool_of`; made under the session's lock
        self._queue = new_queue(self.name, capture_callsite(), new_launcher=launcher)

    def __enter__(self) -> Self:
        queue_of(self)
        generator = entering_generator()
        boundary = None if generator is None else Boundary(generator, None)
        entered_stream.set(EnteredStream(self, entered_stream.get(), boundary))
        return self

    def __exit__(self, *exception: object) -> None:
        entered = entered_stream.get()
        if entered is not None and entered.stream is self and entered.boundary is None:
            entered_stream.set(entered.outer)
        else:
            entered_stream.set(self._without_block(entered, entering_generator() is not None))

    def _without_block(
        self, entered: EnteredStream | None, in_generator: bool
    ) -> EnteredStream | None:
        """The stack `entered` without this block, which a generator may leave out of order."""
        if entered is None:
            return None
        if entered.stream is self and (entered.boundary is not None) == in_generator:
            return entered.outer
        return entered._replace(outer=self._without_block(entered.outer, in_generator))

    def close(self) -> None:
        """Take no more work, and end the thread once what is queued has finished.

        It does not wait for that work. Dropping the last reference does the same.
        """
        close_and_join(self._queue)
        if self._pool is not None:
            close_and_join(self._pool)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a copy of a model shares its thread, as it does its device

    def __del__(self) -> None:
        if hasattr(self, "_queue"):
            close_queue(self._queue)
            if self._pool is not None:
                close_queue(self._pool)

    def __repr__(self) -> str:
        closed = " closed" if self._queue.closing else ""
        return f"<Stream {self.name!r} on {self.device}{closed}>"


def pool_of(stream: Any) -> RunQueue | None:
    """A private pool for the ops of a function on `stream`, which can then block on them without
    waiting behind unrelated work. None once half of `max_threads` are taken."""

    def make() -> None:
        if stream._pool is None:
            stream._pool = new_queue(f"{stream.name}-ops", stream._queue.callsite, pooled=True)

    if stream._pool is None:
        locked(make)
    pool: RunQueue = stream._pool
    has_room = 2 * scheduler.pool.thread_count() < get_options().max_threads
    return pool if pool.workers or has_room else None


def close_and_join(queue: RunQueue) -> None:
    """`close_queue`, and if that ends its threads at once, wait until they have gone."""
    workers = threads_of(queue)
    close_queue(queue)
    for worker in workers:
        if worker.dismissed and not holding_lock():
            worker.join(_CLOSE_TIMEOUT)
