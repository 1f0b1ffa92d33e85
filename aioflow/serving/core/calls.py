"""One call of a served function, and how its outcome gets back to the caller's loop."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextvars import Context
from types import TracebackType
from typing import Any

from aioflow._platform import drop_our_frames, running_loop
from aioflow.runtime import PLAIN, tree_map
from aioflow.tensor import Tensor

_SEARCHED = Tensor, list, tuple, dict
_FOREIGN_ARRAYS = ("torch", "Tensor"), ("cupy", "ndarray")


class Call:
    """Written by its caller until it is queued, and then by the task that takes it."""

    __slots__ = ("arrived", "ended", "error", "item", "key", "owner", "priority", "root", "waiter")

    def __init__(self, owner: tuple[Any, ...], item: Any) -> None:
        self.owner = owner  # the instance of a method; empty for a function
        self.item = item
        self.key: Hashable = None
        self.priority = 0.0
        self.arrived = 0.0
        self.root = 0  # a drain that waits for the instruction of this number waits for this too
        self.waiter: asyncio.Future[None] | None = None  # what the caller is awaiting
        self.ended = False
        self.error: tuple[BaseException, TracebackType | None] | None = None

    def raise_if_failed(self) -> None:
        if self.error is not None:
            try:
                raise BaseException.with_traceback(*self.error)
            finally:
                self.error = None  # the traceback leads here, which would make a cycle


def tensors_in(value: Any) -> Sequence[Tensor]:
    """`value` if it is a tensor, or those inside it if it is a list, a tuple or a dict."""
    if not isinstance(value, _SEARCHED):
        return ()
    if type(value) in (list, tuple) and PLAIN.issuperset(map(type, value)):
        return ()
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    tree_map(collect, value, (Tensor,))
    return found


def foreign_array_types() -> tuple[type, ...]:
    """Those of other libraries, if imported, whose rows are views that can be written."""
    found = [getattr(sys.modules.get(module), name, None) for module, name in _FOREIGN_ARRAYS]
    return tuple(filter(None, found))


def copy_array(value: Any) -> Any:
    """Not always by `copy.copy`, after which a torch tensor shares its memory."""
    return value.clone() if hasattr(value, "clone") else copy.copy(value)


def fail(calls: Sequence[Call], error: BaseException) -> None:
    """Set each call's error. Each gets a copy, since raising an exception changes it."""
    drop_our_frames(error)
    traceback = error.__traceback__
    for call in calls:
        call.error = error if len(calls) == 1 else copy_exception(error), traceback


def end(calls: Sequence[Call], own_loop: asyncio.AbstractEventLoop | None = None) -> None:
    """Tell the callers that nothing more will come. From any thread."""
    for call in calls:
        call.owner, call.item, call.key, call.ended = (), None, None, True
    notify(calls, own_loop)


def notify(calls: Iterable[Call], own_loop: asyncio.AbstractEventLoop | None = None) -> None:
    """Resume the callers, with one wake-up for each loop. From any thread, even in a finalizer.

    A task that runs on its callers' loop gives that as `own_loop`, which saves a turn of it.
    """
    by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for call in calls:
        if (waiter := call.waiter) is not None:
            by_loop[waiter.get_loop()].append(waiter)
    for loop, waiters in by_loop.items():
        if loop is own_loop and loop is running_loop():
            wake(waiters)
        else:
            wake_threadsafe(waiters)


def wake_threadsafe(waiters: Sequence[asyncio.Future[None]]) -> None:
    """`wake` from any thread, for futures of one loop."""
    with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
        waiters[0].get_loop().call_soon_threadsafe(wake, waiters, context=Context())


def wake(waiters: Iterable[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)


def copy_exception(error: BaseException) -> BaseException:
    """An exception that looks the same, or `error` itself if none can be made."""
    for make in (copy.copy, _without_init):
        with contextlib.suppress(Exception):
            new = make(error)
            if type(new) is type(error) and str(new) == str(error) and new is not error:
                vars(new).update(vars(error))
                if isinstance(notes := vars(error).get("__notes__"), list):
                    vars(new)["__notes__"] = notes.copy()
                for field in ("__cause__", "__context__", "__suppress_context__", *_slots(error)):
                    if hasattr(error, field):
                        object.__setattr__(new, field, getattr(error, field))
                return new
    return error


def _without_init(error: BaseException) -> BaseException:
    """For a class whose `__init__` does not take the `args` that it stores."""
    new = type(error).__new__(type(error), *error.args)
    object.__setattr__(new, "args", error.args)
    vars(new).update(vars(error))
    return new


def _slots(error: BaseException) -> list[str]:
    """The names of its `__slots__` that are set, which `copy.copy` leaves out."""
    state = object.__getstate__(error)
    return list(state[1]) if isinstance(state, tuple) else []
