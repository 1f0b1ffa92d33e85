"""Refuses a wait, made inside an instruction, for work that needs the waiter to move on first.

Each such wait is checked as it begins, so a cycle through several streams is caught by whichever
wait would close it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from aioflow.runtime import edges, origin, threads
from aioflow.runtime.errors import DeadlockError
from aioflow.runtime.ledger import ledger
from aioflow.runtime.states import FINISHED, RUNNING

if TYPE_CHECKING:
    from aioflow.runtime.instruction import Instruction
    from aioflow.runtime.worker import Worker

_awaiting: dict[Instruction[Any], Instruction[Any]] = {}  # by coroutine; guarded by the lock


def refuse_block(worker: Worker, target: Instruction[Any]) -> None:
    """Raise if `target` cannot finish while `worker` blocks. Called under the lock."""
    lane = worker.lane
    last_thread = not lane.pooled or (
        lane.blocked + 1 >= len(lane.workers) and not threads.has_room()
    )
    for needed in _needs(target):
        if needed is worker.current:
            raise _waits_for_itself(needed, target)
        has_own_thread = lane.pooled and needed._state == RUNNING
        if needed._lane is lane and last_thread and needed._state < FINISHED and not has_own_thread:
            raise DeadlockError(
                f"waiting for {target.name} blocks {threads.describe(lane)}, which has yet to run "
                f"{needed.name} (issued at {origin.format_line(needed._origin)}); "
                "await it from a coroutine, or give it another stream"
            )


def begin_await(waiter: Instruction[Any], target: Instruction[Any]) -> None:
    """Raise if `target` needs the coroutine `waiter` to finish. Called under the lock."""
    if waiter in _needs(target):
        raise _waits_for_itself(waiter, target)
    _awaiting[waiter] = target


def end_await(waiter: Instruction[Any]) -> None:
    _awaiting.pop(waiter, None)


def awaited_by(waiter: Instruction[Any]) -> Instruction[Any] | None:
    return _awaiting.get(waiter)


def _waits_for_itself(waiter: Instruction[Any], target: Instruction[Any]) -> DeadlockError:
    what = "itself" if waiter is target else f"{target.name}, which cannot finish before it does"
    return DeadlockError(
        f"{waiter.name} (issued at {origin.format_line(waiter._origin)}) waits for {what}"
    )


def _needs(target: Instruction[Any]) -> Iterator[Instruction[Any]]:
    """`target` and everything that must move before it can be done."""
    blocked = [worker for worker in ledger.workers.values() if worker.blocked_on is not None]
    stack, seen = [] if target._done else [target], {target}
    while stack:
        needed = stack.pop()
        yield needed
        further = [*edges.predecessors(needed), *needed._lane.ahead_of(needed)]
        if needed is not target and needed._nest is not None:
            further += needed._nest.children
        waits: list[Instruction[Any] | None] = [_awaiting.get(needed)]
        if needed._state < FINISHED:
            waits += [
                worker.blocked_on
                for worker in blocked
                if worker.current is needed
                or (worker.lane is needed._lane and not worker.lane.pooled)
            ]
        further += [awaited for awaited in waits if awaited is not None and not awaited._done]
        for each in further:
            if each not in seen:
                seen.add(each)
                stack.append(each)
