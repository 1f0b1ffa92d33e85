"""One piece of issued work, and the handle that users await."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Generator, Sequence
from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from aioflow.runtime import scheduler, waiting
from aioflow.runtime.context import entered_scope, running, this_thread
from aioflow.runtime.ledger import change
from aioflow.runtime.states import COLLECTIVE, FETCH, NEW, RUNNING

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
        "_is_coroutine",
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
    name: str
    _kind: int
    _function: Callable[..., Any]
    _args: Sequence[Any]  # if this is `_inputs` itself, the one input's result is passed instead
    _reads: Sequence[Record]
    _writes: Sequence[Record]  # one that is not also read is overwritten whole, which heals it
    _inputs: Sequence[Instruction[Any]]
    _lane: Lane
    _origin: Origin
    _context: Context
    _scope: Scope | None
    _parent: Instruction[Any] | None
    _nest: Nest | None
    _number: int
    _root: int  # the number of its outermost ancestor
    _state: int
    # A lone neighbour is stored bare, which saves a chain two containers an instruction.
    _predecessors: Instruction[Any] | set[Instruction[Any]] | None
    _successors: Instruction[Any] | list[Instruction[Any]] | None
    _waiters: list[Callable[[], object]] | None
    _task: asyncio.Task[Any] | None
    _is_coroutine: bool  # left unset for functions, which saves them a store
    _cancelling: bool
    _done: bool
    _value: Result
    _failure: Failure | None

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
        An issued collective is never cancelled.
        """
        if self._done or self._kind == COLLECTIVE:
            return False
        change(scheduler.cancel, self)
        if self._done:
            return self._failure is not None and self._failure.is_cancellation
        return self._state < RUNNING or self._task is not None or hasattr(self, "_is_coroutine")

    def __repr__(self) -> str:
        if not self._done:
            state = "running" if self._state >= RUNNING else "waiting"
        elif self._failure is None:
            state = "finished"
        else:
            state = "cancelled" if self._failure.is_cancellation else "failed"
        return f"<Instruction {self.name!r} {state}>"


def build(
    kind: int,
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    reads: Sequence[Record],
    writes: Sequence[Record],
    lane: Lane,
    origin: Origin,
) -> Instruction[Any]:
    """An instruction that is ready to be issued. As `__init__` this would cost 0.7 µs more."""
    new: Instruction[Any] = Instruction()
    new.name = name
    new._kind = kind
    new._function = function
    new._args = args
    new._reads = reads
    new._writes = writes
    new._inputs = ()
    new._lane = lane
    new._origin = origin
    new._context = copy_context()
    new._scope = entered_scope.get() if kind != FETCH else None
    worker = this_thread.worker
    new._parent = running.get() if worker is None else worker.current or running.get()
    new._number = new._root = 0
    new._state = NEW
    new._nest = new._predecessors = new._successors = new._waiters = new._task = None
    new._failure = None
    new._cancelling = new._done = False
    return new
