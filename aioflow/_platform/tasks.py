"""Who awaits whom. Before Python 3.14 only asyncio's private callbacks and the stack say so."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import gc
import inspect
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import CellType, FrameType
from typing import Any

_generator_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
    ("PyFrame_GetGenerator", ctypes.pythonapi)
)
_WAITING_MODULES = "asyncio.tasks", "anyio._backends._asyncio"
_MOST_SEARCHED = 4096  # items of a container
_ENTER_FOR_THEIR_CALLER = (
    "__aenter__",
    "enter_async_context",
    "__enter__",
    "__exit__",
    "enter_context",
)


def is_awaited_by(task: asyncio.Future[Any], outer: asyncio.Future[Any]) -> bool:
    return outer in held_up_by(task)


def held_up_by(task: asyncio.Future[Any]) -> Iterator[asyncio.Future[Any]]:
    """`task`, and all that is suspended until it ends: by `await`, `gather`, `wait`, `wait_for`,
    `shield` or the end of a task group, at any depth."""
    stack, seen = [task], {task}
    while stack:
        yield (future := stack.pop())
        for callback, _ in list(getattr(future, "_callbacks", None) or ()):
            if (further := completed_by(callback)) is not None and further not in seen:
                seen.add(further)
                stack.append(further)


def has_raised(task: asyncio.Task[Any]) -> bool:
    """Unlike `task.exception()`, this lets asyncio still log an error that nobody retrieves."""
    return getattr(task, "_exception", None) is not None


def completed_by(callback: Any) -> Any:
    """The future or task that one of asyncio's or anyio's own done callbacks lets go on."""
    owner = getattr(callback, "__self__", None)
    if isinstance(owner, asyncio.Task):
        return owner if "wakeup" in callback.__name__ else None
    if isinstance(owner, asyncio.TaskGroup):
        return getattr(owner, "_on_completed_fut", None)
    function = callback.func if isinstance(callback, partial) else callback
    if not inspect.isfunction(function) or function.__module__ not in _WAITING_MODULES:
        return None
    if function.__name__ == "_release_waiter":
        return callback.args[0]
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not set yet
            cells[name] = cell.cell_contents
    if function.__qualname__.startswith(("gather.", "shield.")):
        return cells.get("outer")
    if function.__name__ == "task_done":  # of anyio's task group
        return getattr(cells.get("self"), "_on_completed_fut", None)
    ends_without_it = cells.get("timeout_handle") is not None or (
        cells.get("return_when") == asyncio.FIRST_COMPLETED and cells.get("counter") != 1
    )
    return None if ends_without_it else cells.get("waiter")


def clear_wrapper_later() -> None:
    """For an `__await__` that is about to raise its object's own exception.

    `gather` and the like await that object from a coroutine of asyncio's, whose frame would lead
    from the traceback back to the exception.
    """
    caller = sys._getframe(1).f_back
    if caller is not None and caller.f_code.co_name == "_wrap_awaitable":
        asyncio.get_running_loop().call_soon(caller.clear)


class AsyncGeneratorWatch:
    """Follows a generator without keeping it alive, so that dropping it still closes it."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame
        self._generator = weakref.ref(_generator_of(frame))
        code, variables = frame.f_code, frame.f_locals
        given = *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars
        self._given = {id(variables.get(name)) for name in given}  # its consumer may use them too
        if type(variables) is dict:  # a snapshot before Python 3.13, which would keep values alive
            variables.clear()

    def is_calling(self) -> bool:
        """Whether it is on this thread's stack."""
        frame: FrameType | None = sys._getframe(1) if self._frame.f_back is not None else None
        while frame is not None and frame is not self._frame:
            frame = frame.f_back
        return frame is not None

    def has_ended(self) -> bool:
        generator = self._generator()
        return generator is None or generator.ag_frame is None

    def is_producing(self) -> bool:
        """Whether it is running or awaiting, rather than stopped at a `yield`."""
        generator = self._generator()
        return generator is not None and generator.ag_running

    def holds(self, tasks: set[Any]) -> bool:
        """Whether one is in a variable of its own, or in a container or task group there."""
        found = gc.get_referents(self._generator())  # much quicker than `f_locals`
        found += gc.get_referents(*[each for each in found if type(each) is CellType])
        found = [each for each in found if id(each) not in self._given]
        found += [vars(each).get("_tasks") for each in found if type(each).__name__ == "TaskGroup"]
        containers = [each for each in found if type(each) in (list, tuple, set, dict, deque)]
        found += gc.get_referents(*[each for each in containers if len(each) <= _MOST_SEARCHED])
        return not set(map(id, tasks)).isdisjoint(map(id, found))


def generator_entering() -> AsyncGeneratorWatch | None:
    """The async generator that has the `with`, if one does. Call it from a helper of `__enter__`.

    One under `asynccontextmanager` does not count, as its `yield` stands for its caller's block.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        code, caller = frame.f_code, frame.f_back
        if code.co_flags & inspect.CO_ASYNC_GENERATOR:
            if caller is None or caller.f_code.co_name not in ("__aenter__", "__aexit__"):
                return AsyncGeneratorWatch(frame)
        elif code.co_name not in _ENTER_FOR_THEIR_CALLER:
            return None
        frame = caller
    return None
