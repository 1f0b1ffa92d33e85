"""`af.iterate`: a plain generator, advanced on a stream and read by `async for`.

One instruction fills the buffer and ends, and the reader issues the next when half is gone. So no
thread waits for a slow reader, and a drain waits for no more than one buffer.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from aioflow._platform import never_free
from aioflow.runtime import (
    USER,
    ForkError,
    InstructionCancelled,
    Node,
    RunQueue,
    Stream,
    capture_callsite,
    change,
    choose_queue,
    close_queue,
    cpu_queue,
    detach,
    detached_context,
    entered_stream,
    get_options,
    hooks,
    is_closed,
    issue_unthrottled,
    locked,
    new_failure,
    new_queue,
    on_end,
    prepare,
    shield,
    type_name,
    wait_for_all,
)
from aioflow.serving.core.calls import end, fail, notify
from aioflow.serving.core.settings import count
from aioflow.serving.core.signatures import is_async, name_of
from aioflow.serving.streams.reader import Reader, Source, wrap_control_flow

Value = TypeVar("Value")

_open: dict[Iteration, None] = {}  # guarded by the session's lock
_users: Counter[RunQueue] = Counter()  # of the threads that this module has made; likewise
_EXHAUSTED = object()


def iterate(
    fn: Callable[..., Iterable[Value]],
    /,
    *args: Any,
    max_buffer: int = 16,
    stream: Stream | None = None,
) -> Reader[Value]:
    """`async for` over the generator, or other iterable, that `fn(*args)` gives.

    It runs at most `max_buffer` values ahead of the reader, with the caller's context variables, on
    `stream`, the current stream or else a thread of its own. Arguments and values pass as they are.
    When the reader leaves or is cancelled, the generator is closed on that thread, once it has
    reached its next `yield`. `aclose()` waits for that, and a failure in it goes to the next drain.

    Generators get at most half of `max_threads`. Past that they share those threads: one that
    blocks then holds up another, and thread-local state must not be kept across a `yield`.
    """
    if not callable(fn):
        hint = ", as in af.iterate(fn, *args)" if inspect.isgenerator(fn) else ""
        raise TypeError(f"iterate: expected a generator function{hint}, not {type_name(fn)}")
    if is_async(fn):
        raise TypeError(f"iterate: {name_of(fn)} is async; it needs no thread, so call it directly")
    if stream is not None and not isinstance(stream, Stream):
        raise TypeError(f"iterate: stream must be an af.Stream, not {type_name(stream)}")
    get_options()
    return Reader(Iteration(fn, args, count("iterate: max_buffer", max_buffer), stream))


class Iteration(Source):
    """Guarded by the session's lock, but for the iterator, which the one pending node owns."""

    def __init__(
        self, fn: Callable[..., Any], args: tuple[Any, ...], limit: int, stream: Stream | None
    ) -> None:
        super().__init__(name_of(fn), (), partial(fn, *args))
        self._limit, self._origin = limit, capture_callsite()
        self._queue: RunQueue = choose_queue(stream, [], False)
        self._stream = stream or entered_stream.get()  # kept alive: dropping it would close it
        self._context = detached_context()
        self._iterator: Iterator[Any] | None = None
        self._pending: Node | None = None  # fills the buffer, or closes the iterator
        self._stopping = self._has_left = False

    async def open(self) -> None:
        locked(self._register)
        self.started = True
        self.request_more()

    def request_more(self) -> None:
        if self._pending is None and 2 * len(self.values) <= self._limit:
            change(self._schedule, True)

    def leave(self) -> None:
        self._has_left = True
        # Once the session has closed, a frozen daemon thread may hold the lock for good.
        if not self.ended and not is_closed():
            change(self.stop)

    async def wait_until_closed(self) -> None:
        while (node := self._pending) is not None and not self.ended:
            await wait_for_all(lambda: [] if node.done else [node])

    def producers(self) -> list[Node]:
        return [] if self._pending is None else [self._pending]

    def stop(self) -> None:
        if not self._stopping:
            self._stopping = True
            self.error = InstructionCancelled(f"{self.name} was cancelled"), None
        self._schedule(False)

    def _register(self) -> None:
        # A generator may block, or keep thread-local state such as `torch.no_grad()` between
        # values, so it never runs on the pool.
        if self._queue is cpu_queue:
            if len(_users) < max(get_options().max_threads // 2, 1):
                self._queue = new_queue(self.name, self._origin, owner="iterate")
            else:
                self._queue = min(_users, key=_users.__getitem__)
            _users[self._queue] += 1
        _open[self] = None

    def _unregister(self) -> bool:
        """Returns whether it was the last to use a thread of this module's."""
        if _open.pop(self, True) or self._queue not in _users:
            return False
        _users[self._queue] -= 1
        if is_last := not _users[self._queue]:
            del _users[self._queue]
        return is_last

    def _schedule(self, wanted: bool) -> None:
        if self._pending is not None or self not in _open or not (wanted or self._stopping):
            return
        new = prepare(USER, self.name, self._run, (), (), (), self._queue, self._origin)
        detach(new, Context(), self.root if self._stopping else 0)
        shield(new)  # so that it always closes the generator; a reset cancels through a hook
        on_end(new, partial(self._check_that_it_ran, new))
        self._pending = new
        issue_unthrottled(new)

    def _check_that_it_ran(self, node: Node) -> None:
        if node.failure is not None and not node.failure.is_cancellation:
            fail([self], node.failure.see())  # it was refused, or had no thread
            self._finish()

    def _run(self) -> None:
        try:
            self._context.run(self._fill)
        except BaseException as error:  # dropped if the reader leaves before it gets this far
            self._stopping = True
            if not self._has_left:
                fail([self], wrap_control_flow(self.name, error))
        if not locked(self._pause):
            self._finish()

    def _fill(self) -> None:
        if self._iterator is None and not self._stopping:
            made = self.item()
            if not isinstance(made, Iterable) and not hasattr(made, "__getitem__"):
                raise TypeError(f"iterate: {self.name} must yield, but returned {type_name(made)}")
            self._iterator = iter(made)
        for _ in range(self._limit):
            if self._stopping or len(self.values) >= self._limit:
                return
            assert self._iterator is not None
            if (value := next(self._iterator, _EXHAUSTED)) is _EXHAUSTED:
                self._stopping, self.error = True, None
                return
            self.values.append(value)
            notify([self])

    def _pause(self) -> bool:
        """End this fill; returns False if the iteration is over instead."""
        if self._stopping:
            return False
        assert self._pending is not None
        self.root, self._pending = self._pending.root, None  # so that a reset waits for the close
        self._schedule(not self.values)  # a reader that drained it meanwhile could not ask
        return True

    def _finish(self) -> None:
        iterator, self._iterator = self._iterator, None
        try:
            if (close := getattr(iterator, "close", None)) is not None:  # as `yield from` does
                self._context.run(close)
        except BaseException as error:
            new_failure(self._pending, error).report()
        if locked(self._unregister):
            close_queue(self._queue)
        self._stream = None
        end([self])


def _cancel_all() -> None:
    for iteration in locked(_open.copy):
        change(iteration.stop)


def _disown_all() -> None:
    for each in _open:
        error = ForkError(f"the iteration of {each.name} began before the process was forked")
        each.error, each.ended = (error, None), True
    never_free(list(_open))  # the parent's generators must not run their `finally` blocks here
    _open.clear()
    _users.clear()


hooks.cancelled.append(_cancel_all)
hooks.close_background.append(_cancel_all)
hooks.forked.append(_disown_all)
