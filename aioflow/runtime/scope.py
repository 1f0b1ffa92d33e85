"""Structured ownership: work does not outlive the block that issued it."""

from __future__ import annotations

import asyncio
import contextlib
import math
import sys
from functools import partial
from numbers import Real
from types import TracebackType
from typing import Any, Self

from aioflow.runtime import backpressure, generator_scope, waiting
from aioflow.runtime.context import entered_scope
from aioflow.runtime.core.failure import Failure, raise_first
from aioflow.runtime.core.node import FETCH, Node
from aioflow.runtime.core.ownership import Owner, for_caller, not_needed_by, still_open, surrounding
from aioflow.runtime.session_state import change, change_core, locked, scheduler, state

_shielded = Owner(True, None)  # owns the nodes given to `shield`; guarded by the session's lock


class Scope:
    """Made by `af.scope`."""

    def __init__(self, timeout: float | None, shield: bool) -> None:
        self._timeout = timeout
        self._shield = shield
        self._deadline: asyncio.Timeout | generator_scope.Deadline | None = None

    async def __aenter__(self) -> Self:
        if self._deadline is not None:
            raise RuntimeError("scope: already entered; call af.scope() for each `async with`")
        if (generator := generator_scope.entering_generator()) is None:
            self._deadline = asyncio.timeout(self._timeout)
        else:
            self._deadline = generator_scope.Deadline(generator, self._timeout, self._give_up)
        await self._deadline.__aenter__()
        try:
            if not self._shield:  # a shield guards clean-up, which must not be kept waiting
                await backpressure.throttle()
        except BaseException as error:
            await self._deadline.__aexit__(type(error), error, error.__traceback__)
            raise
        self._owner, self._entered_from = Owner(self._shield, self._deadline), entered_scope.get()
        if generator is not None:
            self._owner.boundary = generator_scope.Boundary(generator, self._entered_from)
        change_core(self._owner.open, for_caller(self._entered_from))
        entered_scope.set(self._owner)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._deadline is not None
        owner = self._owner
        unfinished = partial(locked, owner.unfinished)
        if owner.boundary is None or entered_scope.get() is owner:  # else it is the consumer's
            entered_scope.set(self._entered_from)
        interruption: asyncio.CancelledError | None = None
        try:
            if error is not None:
                self._give_up()
            # A coroutine that is being closed cannot suspend, so it cancels without waiting.
            while not isinstance(error, GeneratorExit) and unfinished():
                try:
                    with contextlib.nullcontext() if interruption is None else _anyio_shield():
                        await waiting.wait_for_all(unfinished)
                except asyncio.CancelledError as cancellation:
                    interruption = cancellation
                    self._give_up()
        finally:
            failures = list(owner.failures)
            change_core(owner.close)
            if owner.boundary is not None:
                owner.boundary.end()
            # A deadline that passes while an exception unwinds must not replace that exception.
            ending = error if error is not None else interruption
            expired = self._deadline.expired()
            await self._deadline.__aexit__(type(ending) if ending else None, ending, traceback)
        if interruption is not None and (error is None or not expired):
            raise interruption
        if error is None and failures:
            raise_first(failures)

    def _give_up(self) -> None:
        change(_abandon, self._owner)


def _anyio_shield() -> contextlib.AbstractContextManager[Any]:
    """anyio cancels a task again at every turn of the loop until it leaves or shields itself."""
    anyio = sys.modules.get("anyio")
    return contextlib.nullcontext() if anyio is None else anyio.CancelScope(shield=True)


def scope(timeout: float | None = None, shield: bool = False) -> Scope:
    """Own the instructions issued inside an `async with` block, child tasks included.

    Leaving normally waits for them and raises any failure that nobody saw. An exception, a
    cancellation or `timeout` seconds (`TimeoutError`) cancels those not started and running
    coroutines, and waits for running functions. With `shield=True` only the scope's own timeout
    cancels its work; otherwise leaving waits for it. Cancelled work leaves the queue at once and
    lets go of its inputs.

    In an async generator it owns what the generator issues, itself or through tasks that it awaits
    or keeps in a local variable, and none of the consumer's work or of other threads'. A timeout at
    a `yield` cancels that work, and is raised once the generator goes on. Under
    `contextlib.asynccontextmanager` it covers the caller's block.
    """
    if timeout is not None and (not isinstance(timeout, Real) or math.isnan(timeout)):
        raise TypeError(f"scope: timeout must be a number of seconds or None, not {timeout!r}")
    return Scope(None if timeout is None else float(timeout), bool(shield))


class WorkGroup:
    """Collects the work that this task issues from now on. Unlike a scope, it never cancels that
    work, and waits for it only when asked."""

    def __init__(self) -> None:
        self._owner = Owner(False, None)
        self._owner.failed_writes = []
        entered_scope.set(self._owner)

    async def failures(self) -> list[Failure]:
        """Wait for the work, and return its failures that nobody has seen."""
        await waiting.wait_for_all(partial(locked, self._owner.unfinished))
        return list(self._owner.failures)

    async def check_persistent_writes(self) -> None:
        """Wait for its writes to persistent records; raises if one is cancelled or fails unseen."""
        if self._owner.pending or self._owner.failed_writes:
            await waiting.wait_for_all(lambda: [n for n in locked(self._writers) if not n.done])
            if failures := locked(self._failed_writes):
                raise_first(failures)

    def _writers(self) -> list[Node]:
        pending = self._owner.pending
        # Not by `is_persistent`, which is false until the op that makes the tensor has run.
        return [node for node in pending if any(r.failed_writes is not None for r in node.writes)]

    def _failed_writes(self) -> list[Failure]:
        # A cancelled writer enters `failed_writes` only when it retires, so look at pending ones.
        failures = [*(self._owner.failed_writes or ()), *(n.failure for n in self._writers())]
        return [f for f in failures if f and (f.is_cancellation or f in scheduler.unseen)][:1]

    def close(self) -> None:
        change_core(self._owner.close)


def shield(new: Node) -> None:
    """Before its issue: have a reset or an exit that cancels wait for `new`, as for clean-up."""
    new.owner = _shielded


def cancel_unshielded(nodes: list[Node]) -> None:
    """Under the lock: cancel `nodes`, except shielded work and what computes its inputs."""
    exposed, shielded = [], []
    for node in nodes:
        if any(owner.shield for owner in surrounding(node.owner)):
            shielded.append(node)
        elif node.kind != FETCH:
            exposed.append(node)
    for node in not_needed_by(shielded, exposed):
        scheduler.cancel(node)


def unclaimed_failures() -> list[Failure]:
    """The unseen failures, less those that another task's open scope is going to raise."""
    ours = {None, _shielded, *surrounding(for_caller(entered_scope.get()))}
    return [
        failure
        for failure in list(scheduler.unseen)
        if still_open(failure.owner) in ours and not 0 < failure.root <= state.answered_for
    ]


def _abandon(owner: Owner) -> None:
    if not owner.shield or owner.deadline.expired():
        for each in owner.family(False):
            each.cancelled = True
        _cancel_pending(owner)
        return
    # An outer scope that has timed out cannot exit until this one has, so cancel its work now.
    for outer in surrounding(owner.outer):
        if outer.deadline is not None and outer.deadline.expired():
            _cancel_pending(outer)


def _cancel_pending(owner: Owner) -> None:
    unshielded, family = set(owner.family(False)), owner.family(True)
    exposed = [node for each in family if each in unshielded for node in each.pending]
    shielded = [node for each in family if each not in unshielded for node in each.pending]
    for node in not_needed_by(shielded, exposed):
        scheduler.cancel(node)
