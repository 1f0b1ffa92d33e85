"""One call of a batched function, and how its answer gets back to the caller's loop."""

from __future__ import annotations

import asyncio
import contextlib
import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import Context
from time import monotonic
from types import TracebackType
from typing import Any

from aioflow._platform import drop_our_frames


class Request:
    """Written by its caller until it joins a line, and then by the turn that takes it."""

    __slots__ = ("arrived", "bell", "error", "item", "key", "on_leave", "owner", "root", "value")

    def __init__(self, owner: tuple[Any, ...], item: Any, key: Hashable) -> None:
        self.owner = owner  # the instance of a method; empty for a function
        self.item = item
        self.key = key
        self.arrived = monotonic()
        self.root = 0  # a drain that waits for the instruction of this number waits for this too
        self.bell: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.on_leave: Callable[[], None] | None = None  # set while it runs
        self.value: Any = None
        self.error: tuple[BaseException, TracebackType | None] | None = None

    def outcome(self) -> Any:
        if self.error is None:
            return self.value
        try:
            raise BaseException.with_traceback(*self.error)
        finally:
            self.error = None  # the traceback leads here, which would make a cycle


def fail(requests: Sequence[Request], error: BaseException) -> None:
    """Raising an exception changes it, so callers that fail together get one each."""
    drop_our_frames(error)
    traceback = error.__traceback__
    for request in requests:
        request.error = error if len(requests) == 1 else _twin(error), traceback


def deliver(requests: Iterable[Request]) -> None:
    """Resume the callers, with one wake-up for each loop. From any thread."""
    by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
    for request in requests:
        request.owner, request.item, request.key, request.on_leave = (), None, None, None
        by_loop.setdefault(request.bell.get_loop(), []).append(request.bell)
    for bells in by_loop.values():
        ring_soon(bells)


def ring_soon(bells: Sequence[asyncio.Future[None]]) -> None:
    """`ring` from any thread, for bells of one loop."""
    with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
        bells[0].get_loop().call_soon_threadsafe(ring, bells, context=Context())


def ring(bells: Iterable[asyncio.Future[None]]) -> None:
    for bell in bells:
        if not bell.done():
            bell.set_result(None)


def _twin(error: BaseException) -> BaseException:
    """An exception that looks the same, or `error` itself if none can be made."""
    for make in (copy.copy, _without_init):
        with contextlib.suppress(Exception):
            twin = make(error)
            if type(twin) is type(error) and str(twin) == str(error) and twin is not error:
                vars(twin).update(vars(error))
                if isinstance(notes := vars(error).get("__notes__"), list):
                    vars(twin)["__notes__"] = notes.copy()
                for field in ("__cause__", "__context__", "__suppress_context__", *_slots(error)):
                    if hasattr(error, field):
                        object.__setattr__(twin, field, getattr(error, field))
                return twin
    return error


def _without_init(error: BaseException) -> BaseException:
    """For a class whose `__init__` does not take the `args` that it stores."""
    twin = type(error).__new__(type(error), *error.args)
    object.__setattr__(twin, "args", error.args)
    vars(twin).update(vars(error))
    return twin


def _slots(error: BaseException) -> list[str]:
    """A copy leaves these out."""
    state = object.__getstate__(error)
    return list(state[1]) if isinstance(state, tuple) else []
