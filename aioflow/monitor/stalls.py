"""What runs and what waits for what, with the root of a stall first.

The cost follows the number listed, not the number pending: a stall shows in the oldest work.
"""

from __future__ import annotations

from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING, Any

from aioflow.monitor.protocol import Record
from aioflow.runtime import deadlock, edges, origin
from aioflow.runtime.ledger import ledger, locked
from aioflow.runtime.resource import Resource
from aioflow.runtime.states import FINISHED, LAUNCHED, READY, RETIRED

if TYPE_CHECKING:
    from aioflow.runtime.instruction import Instruction
    from aioflow.runtime.lane import Lane

    Pending = Instruction[Any]

_MOST_CAUSES = 8


def instructions(limit: int) -> list[Record]:
    """Running instructions, likeliest culprit first; then the others, oldest first."""
    view = _View()
    running = sorted(view.began, key=view.blame)[:limit]
    oldest = locked(lambda: list(islice(ledger.pending, limit + len(view.began))))
    rest = [each for each in oldest if each not in view.began and each._state != RETIRED]
    return [view.describe(each) for each in (running + rest)[:limit]]


def mention(instruction: Pending) -> Record:
    return {
        "id": instruction._number,
        "name": instruction.name,
        "issued_at": origin.locate(instruction._origin),
    }


def seconds_since(moment: float) -> float:
    return round(max(monotonic() - moment, 0), 6)


class _View:
    """Who is running at one moment, and which of those wait inside their own code."""

    def __init__(self) -> None:
        self.began = ledger.coroutines.copy()
        self._awaits = {each: deadlock.awaited_by(each) for each in self.began}
        self._occupants: dict[Lane, list[Pending]] = {}
        for worker in list(ledger.workers.values()):
            if (current := worker.current) is not None:
                self.began[current] = worker.since
                self._awaits[current] = worker.blocked_on
                self._occupants.setdefault(worker.lane, []).append(current)
        self._awaited = set(self._awaits.values())

    def blame(self, running: Pending) -> tuple[bool, bool, float]:
        """Sorts first what waits for nothing of ours, holds something up and has run longest."""
        has_queue = bool(running._lane.ready) and running in self._occupants.get(running._lane, ())
        wanted = running._successors or running._waiters or running in self._awaited or has_queue
        return self._awaits.get(running) is not None, not wanted, self.began[running]

    def describe(self, instruction: Pending) -> Record:
        state, causes = self._condition(instruction)
        began = self.began.get(instruction)
        return mention(instruction) | {
            "state": state,
            "stream": instruction._lane.name,
            "seconds": None if began is None else seconds_since(began),
            "waits_for": [
                mention(cause) | {"reason": _reason(state, instruction, cause)}
                for cause in sorted(causes, key=lambda cause: cause._number)
            ],
        }

    def _condition(self, instruction: Pending) -> tuple[str, list[Pending]]:
        if instruction in self.began:
            awaited = self._awaits.get(instruction)
            return ("running", []) if awaited is None else ("blocked", [awaited])
        if instruction._state == LAUNCHED:
            return "launched", []
        if instruction._state == FINISHED:
            nest = instruction._nest
            holding = edges.predecessors(instruction) or (nest.children if nest else ())
            return "ended", locked(lambda: list(islice(holding, _MOST_CAUSES)))
        if instruction._state >= READY:
            return "queued", self._occupants.get(instruction._lane, [])[:_MOST_CAUSES]
        return "waiting", locked(
            lambda: list(islice(edges.predecessors(instruction), _MOST_CAUSES))
        )


def _reason(state: str, waiter: Pending, cause: Pending) -> str:
    if state == "queued":
        return "thread"
    if state == "blocked" or cause in waiter._inputs:
        return "result"
    written, touched = waiter._writes, {*waiter._reads, *waiter._writes}
    shared = [each for each in cause._writes if each in touched]
    shared += [each for each in cause._reads if each in written]
    if not shared:
        return "order"
    return f"resource {shared[0].name}" if isinstance(shared[0], Resource) else "tensor"
