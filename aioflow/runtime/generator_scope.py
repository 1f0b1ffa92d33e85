"""Keeps a scope or `with stream` inside an async generator from reaching the generator's consumer.

The two share a task and its context variables, and Python has no hook for a `yield`. So the block
stays entered, and each issue checks whether the generator or its consumer is calling.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any

from aioflow._platform import AsyncGeneratorWatch, generator_entering, held_up_by, running_loop
from aioflow.runtime.context import current_node, entered_scope
from aioflow.runtime.core.node import Node
from aioflow.runtime.core.ownership import Owner, surrounding
from aioflow.runtime.errors import InstructionCancelled
from aioflow.runtime.session_state import state

_OVERDUE_PERIOD = 0.01


def entering_generator() -> AsyncGeneratorWatch | None:
    """The async generator whose `with` is calling. No live frame is inspected during exit."""
    return None if state.shutting_down else generator_entering()


class Boundary:
    """For a block entered in an async generator: tells the generator's code from its consumer's."""

    def __init__(self, generator: AsyncGeneratorWatch, entered_from: Owner | None) -> None:
        self.generator: AsyncGeneratorWatch | None = generator  # None once the scope has ended
        self.entered_from = without_ended(entered_from)
        self._task, self._node = asyncio.current_task(), current_node()

    def end(self) -> None:
        self.generator = self._task = self._node = None

    def owner_for_caller(self, entered: Owner) -> Owner | None:
        """The scope that the calling code is really in, given the one that it last `entered`."""
        owner = without_ended(entered)
        if owner is not entered:  # another task closed the generator, and could not reset this
            entered_scope.set(owner)
        while owner is not None and owner.boundary is not None:
            if owner.boundary.has_caller(partial(_owns, owner)):
                break
            owner = owner.boundary.entered_from
        return owner

    def has_ended(self) -> bool:
        return self.generator is None or self.generator.has_ended()

    def has_caller(self, issued_here: Callable[[Node], bool]) -> bool:
        """Whether the calling code is the generator, its instruction, or a task that it has."""
        generator, host = self.generator, self._task
        if generator is None or host is None:
            return False
        if generator.is_calling():
            return True
        if (node := current_node()) is not self._node:
            return node is not None and issued_here(node)
        task = asyncio.current_task() if running_loop() is not None else None
        if task is None:
            return False
        if task is host:
            return generator.is_producing()
        # Nothing records who started a task, so go by who awaits it or holds it.
        waiting = set(held_up_by(task))
        if host in waiting and generator.is_producing():
            return True
        return generator.holds(waiting - set(held_up_by(host)))


def _owns(owner: Owner, node: Node) -> bool:
    return owner in surrounding(node.owner)


def without_ended(owner: Owner | None) -> Owner | None:
    while owner is not None and owner.boundary is not None and owner.closed:
        owner = owner.boundary.entered_from
    return owner


class Deadline:
    """`asyncio.timeout`, but it cancels the task only while that is inside the generator."""

    def __init__(self, generator: AsyncGeneratorWatch, seconds: float | None, expire: Any) -> None:
        """`expire` is called if the time runs out at a `yield`."""
        self._generator: AsyncGeneratorWatch | None = generator
        self._seconds, self._expire = seconds, expire
        self._timer: asyncio.TimerHandle | None = None
        self._expired = self._cancelled_task = False

    def expired(self) -> bool:
        return self._expired

    async def __aenter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._earlier_cancellations = task, task.cancelling()
        if self._seconds is not None:
            self._timer = task.get_loop().call_later(self._seconds, self._on_time)

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._generator = self._expire = None
        if self._timer is not None:
            self._timer.cancel()
        if self._cancelled_task:
            ours_alone = self._task.uncancel() <= self._earlier_cancellations
            if ours_alone and isinstance(error, asyncio.CancelledError):
                raise TimeoutError from error
        if self._expired and (error is None or isinstance(error, InstructionCancelled)):
            raise TimeoutError from error

    def _on_time(self) -> None:
        first, self._expired = not self._expired, True
        if self._generator is not None and self._generator.is_producing() and not self._task.done():
            self._cancelled_task = self._task.cancel()
            return
        if first:
            self._expire()
        if not self._task.done():
            self._timer = self._task.get_loop().call_later(_OVERDUE_PERIOD, self._on_time)
