"""One piece of issued work, and the handle that users await."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Generator, Sequence
from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from aioflow.runtime import scheduler, waiting
from aioflow.runtime.context import entered_scope, running
from aioflow.runtime.ledger import change
from aioflow.runtime.states import FETCH, NEW, RUNNING

if TYPE_CHECKING:
    from aioflow.runtime.failure import Failure
    from aioflow.runtime.lane import Lane
    from aioflow.runtime.nesting import Nest
    from aioflow.runtime.origin import Origin
    from aioflow.runtime.resource import Record
    from aioflow.runtime.scope import Scope

Result = TypeVar("Result", covariant=True)


class Instruction(Generic[Result]):
    """Work that has been issued. Await it from any loop, any number of times.

    Made by `af.submit`. The underscored fields belong to the runtime, under the ledger's lock.
    """

    __slots__ = (
        "__weakref__",
        "_args",
        "_cancelling",
        "_context",
        "_done",
        "_failure",
        "_function",
        "_inputs",
        "_kind",
        "_lane",
        "_nest",
        "_number",
        "_origin",
        "_parent",
        "_predecessors",
        "_reads",
        "_root",
        "_scope",
        "_state",
        "_successors",
        "_task",
        "_value",
        "_waiters",
        "_writes",
        "name",
    )
    _value: Result

    def __init__(
        self,
        kind: int,
        name: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        reads: Sequence[Record],
        writes: Sequence[Record],
        lane: Lane,
        origin: Origin,
    ) -> None:
        """A record in `writes` but not in `reads` is overwritten whole, which heals it."""
        self.name = name
        self._kind = kind
        self._function = function
        self._args = args
        self._reads = reads
        self._writes = writes
        self._inputs: Sequence[Instruction[Any]] = ()
        self._lane = lane
        self._origin = origin
        self._context: Context = copy_context()
        self._scope: Scope | None = entered_scope.get() if kind != FETCH else None
        self._parent: Instruction[Any] | None = running.get()
        self._nest: Nest | None = None
        self._number = 0
        self._root = 0  # the number of its outermost ancestor
        self._state = NEW
        self._predecessors: set[Instruction[Any]] | None = None
        self._successors: list[Instruction[Any]] | None = None
        self._waiters: list[Callable[[], object]] | None = None
        self._task: asyncio.Task[Any] | None = None
        self._cancelling = False
        self._failure: Failure | None = None
        self._done = False

    def __await__(self) -> Generator[Any, None, Result]:
        if not self._done:
            yield from waiting.suspend(self)
        if self._failure is not None:
            raise self._failure.see()
        return self._value

    async def wait(self) -> Result:
        """Await the result. Cancelling this coroutine leaves the instruction alone."""
        return await self

    def result(self, timeout: float | None = None) -> Result:
        """Block until it is done, then return its result or raise its failure.

        Raises `TimeoutError` after `timeout` seconds, and `DeadlockError` if the wait could never
        end. The instruction carries on in both cases.
        """
        if not self._done and not waiting.block(self, timeout):
            raise TimeoutError(f"{self.name} did not finish within {timeout} s")
        if self._failure is not None:
            raise self._failure.see()
        return self._value

    def done(self) -> bool:
        """Whether it has finished, failed or been cancelled."""
        return self._done

    def cancel(self) -> bool:
        """Stop it from starting, or cancel its running coroutine.

        Returns False if it is too late: it is done, or is a plain function that has started.
        """
        if self._done:
            return False
        change(scheduler.cancel, self)
        if self._done:
            return self._failure is not None and self._failure.is_cancellation
        return self._task is not None or self._state < RUNNING

    def __repr__(self) -> str:
        if not self._done:
            state = "running" if self._state >= RUNNING else "waiting"
        elif self._failure is None:
            state = "finished"
        else:
            state = "cancelled" if self._failure.is_cancellation else "failed"
        return f"<Instruction {self.name!r} {state}>"
