"""What runs and what waits for what, with the root of a stall first.

The cost follows the number listed, not the number pending: a stall shows in the oldest work.
"""

from __future__ import annotations

from itertools import islice
from time import monotonic

from aioflow.monitor.protocol import Record
from aioflow.runtime import (
    FINISHED,
    LAUNCHED,
    READY,
    RETIRED,
    Node,
    Resource,
    RunQueue,
    locate,
    locked,
    pending_nodes,
    state,
    threads_of,
)

_MOST_CAUSES = 8


def instructions(limit: int) -> list[Record]:
    """Running instructions, likeliest culprit first; then the others, oldest first."""
    view = _View()
    running = sorted(view.began, key=view.blame)[:limit]
    oldest = pending_nodes(limit + len(view.began))
    rest = [each for each in oldest if each not in view.began and each.state != RETIRED]
    return [view.describe(each) for each in (running + rest)[:limit]]


def mention(instruction: Node) -> Record:
    return {
        "id": instruction.number,
        "name": instruction.name,
        "issued_at": locate(instruction.callsite),
    }


def seconds_since(moment: float) -> float:
    return round(max(monotonic() - moment, 0), 6)


class _View:
    """Who is running at one moment, and which of those wait inside their own code."""

    def __init__(self) -> None:
        self.began = state.tasks.copy()
        self._awaits = {each: each.awaits for each in self.began}
        self._occupants: dict[RunQueue, list[Node]] = {}
        for worker in threads_of():
            if (current := worker.current) is not None:
                self.began[current] = worker.since
                self._awaits[current] = worker.blocked_on
                self._occupants.setdefault(worker.queue, []).append(current)
        self._awaited = set(self._awaits.values())

    def blame(self, running: Node) -> tuple[bool, bool, float]:
        """Sorts first what waits for nothing of ours, holds something up and has run longest."""
        has_queue = bool(running.queue.ready) and running in self._occupants.get(running.queue, ())
        wanted = running.successors or running.waiters or running in self._awaited or has_queue
        return self._awaits.get(running) is not None, not wanted, self.began[running]

    def describe(self, instruction: Node) -> Record:
        state, causes = self._condition(instruction)
        began = self.began.get(instruction)
        return mention(instruction) | {
            "state": state,
            "stream": instruction.queue.name,
            "seconds": None if began is None else seconds_since(began),
            "waits_for": [
                mention(cause) | {"reason": _reason(state, instruction, cause)}
                for cause in sorted(causes, key=lambda cause: cause.number)
            ],
        }

    def _condition(self, instruction: Node) -> tuple[str, list[Node]]:
        if instruction in self.began:
            awaited = self._awaits.get(instruction)
            return ("running", []) if awaited is None else ("blocked", [awaited])
        if instruction.state == LAUNCHED:
            return "launched", []
        if instruction.state == FINISHED:
            nest = instruction.nest
            holding = (instruction.predecessors or ()) or (nest.children if nest else ())
            return "ended", locked(lambda: list(islice(holding, _MOST_CAUSES)))
        if instruction.state >= READY:
            return "queued", self._occupants.get(instruction.queue, [])[:_MOST_CAUSES]
        return "waiting", locked(
            lambda: list(islice((instruction.predecessors or ()), _MOST_CAUSES))
        )


def _reason(state: str, waiter: Node, cause: Node) -> str:
    if state == "queued":
        return "thread"
    if state == "blocked" or cause in waiter.inputs:
        return "result"
    written, touched = waiter.writes, {*waiter.reads, *waiter.writes}
    shared = [each for each in cause.writes if each in touched]
    shared += [each for each in cause.reads if each in written]
    if not shared:
        return "order"
    return f"resource {shared[0].name}" if isinstance(shared[0], Resource) else "tensor"
