"""Structured ownership: work does not outlive the block that issued it."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterator
from numbers import Real
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from aioflow.runtime import edges, pressure, scheduler, waiting
from aioflow.runtime.context import entered_scope
from aioflow.runtime.failure import Failure, raise_all
from aioflow.runtime.ledger import change, ledger, locked
from aioflow.runtime.states import COLLECTIVE, FETCH

if TYPE_CHECKING:
    from aioflow.runtime.instruction import Instruction


class Scope:
    """Made by `af.scope`. Its collections are guarded by the ledger's lock."""

    def __init__(self, timeout: float | None, shield: bool) -> None:
        self._timeout = timeout
        self._shield = shield
        self._deadline: asyncio.Timeout | None = None
        self._outer: Scope | None = None
        self._inner: set[Scope] = set()
        self._pending: dict[Instruction[Any], None] = {}
        self._failures: dict[Failure, None] = {}
        self._cancelled = False
        self._closed = False

    async def __aenter__(self) -> Self:
        if self._deadline is not None:
            raise RuntimeError("scope: already entered; call af.scope() for each `async with`")
        self._deadline = asyncio.timeout(self._timeout)
        await self._deadline.__aenter__()
        try:
            if not self._shield:  # a shield guards clean-up, which must not be kept waiting
                await pressure.throttle()
        except BaseException as error:
            await self._deadline.__aexit__(type(error), error, error.__traceback__)
            raise
        self._entered_from = entered_scope.get()
        change(self._open)
        entered_scope.set(self)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._deadline is not None
        entered_scope.set(self._entered_from)
        interruption: asyncio.CancelledError | None = None
        try:
            if error is not None:
                change(self._abandon)
            # A coroutine that is being closed cannot suspend, so it cancels without waiting.
            while not isinstance(error, GeneratorExit) and self._unfinished():
                try:
                    await waiting.wait_for_all(self._unfinished)
                except asyncio.CancelledError as cancellation:
                    interruption = cancellation
                    change(self._abandon)
        finally:
            failures = list(self._failures)
            change(self._close)
            # A deadline that passes while an exception unwinds must not replace that exception.
            ending = error if error is not None else interruption
            expired = self._deadline.expired()
            await self._deadline.__aexit__(type(ending) if ending else None, ending, traceback)
        if interruption is not None and (error is None or not expired):
            raise interruption
        if error is None and failures:
            raise_all(failures)

    def _open(self) -> None:
        outer = self._outer = still_open(self._entered_from)
        if outer is not None:
            outer._inner.add(self)
            self._cancelled = outer._cancelled and not self._shield

    def _adopt(self, new: Instruction[Any]) -> None:
        """Own `new`; a task that outlives this scope issues into the one around it."""
        owner = new._scope = still_open(self)
        if owner is not None and owner._cancelled and new._kind == COLLECTIVE:
            new._scope = None
        elif owner is not None:
            owner._pending[new] = None
            if owner._cancelled:
                new._cancelling = True

    def _abandon(self) -> None:
        assert self._deadline is not None
        if not self._shield or self._deadline.expired():
            for scope in self._family(shielded=False):
                scope._cancelled = True
            self._cancel_pending()
            return
        # Waiting for this shield keeps a scope that has timed out from reaching its own exit.
        for outer in surrounding(self._outer):
            if outer._deadline is not None and outer._deadline.expired():
                outer._cancel_pending()

    def _cancel_pending(self) -> None:
        exposed = set(self._family(shielded=False))
        owned = [(scope, list(scope._pending)) for scope in self._family(shielded=True)]
        _cancel_sparing(
            [each for scope, pending in owned if scope in exposed for each in pending],
            [each for scope, pending in owned if scope not in exposed for each in pending],
        )

    def _unfinished(self) -> list[Instruction[Any]]:
        owned = locked(lambda: [list(scope._pending) for scope in self._family(shielded=True)])
        return [each for pending in owned for each in pending if not each._done]

    def _close(self) -> None:
        """Hand whatever is left to the scope around this one."""
        self._closed = True
        outer = still_open(self._outer)
        for inner in list(self._inner):
            inner._outer = outer
        for failure in list(self._failures):
            failure.scope = outer
        for instruction in list(self._pending):
            instruction._scope = outer
        if outer is not None:
            outer._inner.discard(self)
            outer._inner |= self._inner
            outer._failures |= self._failures
            outer._pending |= self._pending
        self._inner, self._failures, self._pending = set(), {}, {}

    def _family(self, *, shielded: bool) -> Iterator[Scope]:
        """This scope and those inside it, with or without the shielded ones."""
        stack = [self]
        while stack:
            scope = stack.pop()
            yield scope
            stack += [inner for inner in scope._inner if shielded or not inner._shield]


def scope(timeout: float | None = None, shield: bool = False) -> Scope:
    """Own the instructions issued inside an `async with` block, child tasks included.

    Leaving normally waits for them and raises any failure that nobody saw. An exception, a
    cancellation or `timeout` seconds (`TimeoutError`) cancels those not started and running
    coroutines, and waits for running functions. With `shield=True` only the scope's own timeout
    cancels its work; otherwise leaving waits for it.
    """
    if timeout is not None and (not isinstance(timeout, Real) or math.isnan(timeout)):
        raise TypeError(f"scope: timeout must be a number of seconds or None, not {timeout!r}")
    return Scope(None if timeout is None else float(timeout), shield)


def still_open(scope: Scope | None) -> Scope | None:
    while scope is not None and scope._closed:
        scope = scope._outer
    return scope


def surrounding(scope: Scope | None) -> Iterator[Scope]:
    """The open scopes from `scope` outwards."""
    while (scope := still_open(scope)) is not None:
        yield scope
        scope = scope._outer


def cancel_unshielded(instructions: list[Instruction[Any]]) -> None:
    """Cancel as the session, the scope around all others, does. Called under the lock."""
    exposed, shielded = [], []
    for instruction in instructions:
        if any(scope._shield for scope in surrounding(instruction._scope)):
            shielded.append(instruction)
        elif instruction._kind != FETCH:
            exposed.append(instruction)
    _cancel_sparing(exposed, shielded)


def _cancel_sparing(exposed: list[Instruction[Any]], shielded: list[Instruction[Any]]) -> None:
    """Cancel `exposed`, less what produces an input of `shielded`, which could not run without."""
    needed, stack = set(shielded), list(shielded)
    while stack:
        consumer = stack.pop()
        for earlier in edges.predecessors(consumer):
            feeds = earlier in consumer._inputs or any(
                record.spoilable and record in consumer._reads for record in earlier._writes
            )
            if feeds and earlier not in needed:
                needed.add(earlier)
                stack.append(earlier)
    for instruction in exposed:
        if instruction not in needed:
            scheduler.cancel(instruction)


def unclaimed_failures() -> list[Failure]:
    """The unseen failures, less those that another task's open scope is going to raise."""
    ours = {None, *surrounding(entered_scope.get())}
    return [
        failure
        for failure in list(ledger.unseen)
        if still_open(failure.scope) in ours and not 0 < failure.root <= ledger.answered_for
    ]
