"""The handle that users hold on issued work."""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import Callable, Generator
from contextvars import Context, copy_context
from functools import partial
from typing import Any, Generic, Self, TypeVar

from aioflow._platform import clear_wrapper_later, running_loop
from aioflow._platform.pickling import keep_former_module
from aioflow.runtime import waiting
from aioflow.runtime.core.node import COLLECTIVE, RUNNING, Node
from aioflow.runtime.core.record import Record
from aioflow.runtime.errors import InstructionCancelled, type_name
from aioflow.runtime.indirect_waits import watch_asyncio_wait
from aioflow.runtime.operations import cancel
from aioflow.runtime.session_state import locked

Result = TypeVar("Result", covariant=True)


class Instruction(Generic[Result]):
    """Work that has been issued. Await it from any loop, any number of times.

    Made by `af.submit` and `af.after`. It works with `asyncio.wait`, `gather` and the like;
    cancelling one of those cancels no work.

    - Its failure spoils what it writes and nothing that it only reads. A function that has a spoilt
      tensor in `writes` does not heal it, since nothing says that it sets every element.
    - A function that is skipped for a failure already known at its issue counts as a new failure.
      Of several unseen ones the first is raised, with the others in a note.
    - The exception keeps the function's frames as long as it, the instruction or a spoilt tensor
      is kept.
    - `StopIteration`, `StopAsyncIteration`, `GeneratorExit` and a stray `CancelledError` arrive as
      the cause of an `InstructionError`.
    """

    __slots__ = ("__weakref__", "_callbacks", "_node")

    def __init__(self, node: Node) -> None:
        self._node = node
        # By their functions' hashes, so that removing one scans few others. Under the lock.
        self._callbacks: dict[int, list[_Callback]] = {}

    @property
    def name(self) -> str:
        """What errors, traces and `aioflow inspect` call it."""
        return self._node.name

    @name.setter
    def name(self, name: str) -> None:
        self._node.name = name

    def __await__(self) -> Generator[Any, None, Result]:
        node = self._node
        if not node.done:
            yield from waiting.suspend(node)
        if node.failure is not None:
            clear_wrapper_later()
            try:
                raise node.failure.see()
            finally:
                del self, node  # avoids a reference cycle through the traceback
        return node.value  # type: ignore[no-any-return]

    async def wait(self) -> Result:
        """Await the result. Cancelling this coroutine leaves the instruction alone."""
        try:
            return await self
        finally:
            del self  # as in `__await__`

    def result(self, timeout: float | None = None) -> Result:
        """Block until it is done, then return its result or raise its failure.

        Raises `TimeoutError` after `timeout` seconds, and `DeadlockError` if the wait could never
        end. The instruction carries on in both cases.
        """
        try:
            return waiting.result_of(self._node, timeout)  # type: ignore[no-any-return]
        finally:
            del self  # as in `__await__`

    def done(self) -> bool:
        """Whether it has finished, failed or been cancelled."""
        return self._node.done

    def cancelled(self) -> bool:
        """Whether it is done because it, or work that it needed, was cancelled."""
        node = self._node
        return node.done and node.failure is not None and node.failure.is_cancellation

    def exception(self) -> BaseException | None:
        """What it failed with, which then counts as seen; None if it finished.

        As on an asyncio future, it raises `InvalidStateError` if the instruction is not done, and
        `CancelledError` if it was cancelled. That one is also an `af.InstructionCancelled`.
        """
        node = self._node
        if not node.done:
            raise asyncio.InvalidStateError(f"{node.name} is not done")
        if node.failure is None:
            return None
        error = node.failure.see()
        if node.failure.is_cancellation:
            raise _Cancelled(*error.args) from error
        return error

    def cancel(self) -> bool:
        """Stop it from starting, or cancel its running coroutine.

        Returns False if it is too late: it is done, or is a plain function that has started.
        An issued collective is never cancelled.
        """
        node = self._node
        if node.done or node.kind == COLLECTIVE:
            return False
        cancel(node)
        if self.done():
            return self.cancelled()
        return node.state < RUNNING or node.stop is not None or node.is_coroutine

    def add_done_callback(
        self, callback: Callable[[Self], object], /, *, context: Context | None = None
    ) -> None:
        """Have `callback(instruction)` called once it is done, on the loop that is running now.

        If none is, the thread that ends the instruction calls it, so it should be brief.
        """
        if not callable(callback):
            raise TypeError(f"add_done_callback: expected a function, not {type_name(callback)}")
        index, key = self._callbacks, _hash(callback)
        added = _Callback(callback, self, context or copy_context(), index.clear)
        locked(lambda: index.setdefault(key, []).append(added))
        waiting.subscribe(self._node, added, None)
        watch_asyncio_wait(self._node, callback)

    def remove_done_callback(self, callback: Callable[[Self], object], /) -> int:
        """Undo every `add_done_callback(callback)` that is still waiting; returns how many."""
        index, key = self._callbacks, _hash(callback)

        def take() -> list[_Callback]:
            alike = index.pop(key, [])
            if others := [each for each in alike if each.function != callback]:
                index[key] = others
            return [each for each in alike if each.function == callback]

        return sum(waiting.unsubscribe(self._node, each) for each in locked(take))

    def __repr__(self) -> str:
        node = self._node
        if not node.done:
            state = "running" if node.state >= RUNNING else "waiting"
        elif node.failure is None:
            state = "finished"
        else:
            state = "cancelled" if node.failure.is_cancellation else "failed"
        return f"<Instruction {node.name!r} {state}>"


class Resource(Record):
    """Stands for a file, a model or anything else that is not a tensor in `reads` and `writes`.

    It only orders: a writer that fails or is cancelled does not spoil it.
    """

    __slots__ = ("__weakref__", "name")

    def __init__(self, name: str = "resource") -> None:
        super().__init__()
        self.name = name

    def __getstate__(self) -> tuple[Any, dict[str, Any]]:
        """A copy is another resource, with no work pending."""
        attributes, slots = _as_pair(object.__getstate__(self))
        return attributes, {name: x for name, x in slots.items() if not hasattr(Record, name)}

    def __setstate__(self, state: Any) -> None:
        Record.__init__(self)
        attributes, slots = _as_pair(state)
        for name, value in (*(attributes or {}).items(), *slots.items()):
            setattr(self, name, value)

    def __repr__(self) -> str:
        return f"Resource({self.name!r})"


class _Cancelled(InstructionCancelled, asyncio.CancelledError):
    pass


class _Callback:
    __slots__ = ("_clear_index", "_context", "_instruction", "_loop", "function")

    def __init__(
        self, function: Any, instruction: Instruction[Any], context: Context, clear_index: Any
    ) -> None:
        self.function, self._instruction, self._context = function, instruction, context
        self._loop, self._clear_index = running_loop(), clear_index

    def __call__(self) -> None:
        self._clear_index()  # or the instruction and its result would stay in a cycle
        call = partial(self.function, self._instruction)
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(call, context=self._context)
            return
        try:
            self._context.copy().run(call)
        except BaseException as error:  # it must not end the stream's thread
            sys.excepthook(type(error), error, error.__traceback__)


def _as_pair(state: Any) -> tuple[Any, dict[str, Any]]:
    """An object's `__dict__` and its slots; with no slot set, its state is the first alone."""
    return state if isinstance(state, tuple) else (state, {})


def _hash(callback: object) -> int:
    try:
        return hash(callback)
    except TypeError:  # a dataclass with `__call__`, say
        return 0


keep_former_module("aioflow.runtime.resource", Resource)
