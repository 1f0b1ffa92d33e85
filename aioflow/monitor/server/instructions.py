"""What runs and what waits for what, with the likeliest cause of a stall first.

Only running instructions and the oldest pending ones are read, so a long queue costs nothing.
"""

from __future__ import annotations

from collections.abc import Iterable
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

_MAX_CAUSES = 8


def describe(limit: int) -> list[Record]:
    """Running instructions, likeliest culprit first; then the others, oldest first."""
    now = _Running()
    running = sorted(now.began, key=now.suspicion)[:limit]
    oldest = pending_nodes(limit + len(now.began))
    rest = [each for each in oldest if each not in now.began and each.state != RETIRED]
    return [now.describe(each) for each in (running + rest)[:limit]]


def brief(instruction: Node) -> Record:
    return {
        "id": instruction.number,
        "name": instruction.name,
        "issued_at": locate(instruction.callsite),
    }


def seconds_since(moment: float) -> float:
    return round(max(monotonic() - moment, 0), 6)


class _Running:
    """The running instructions at one moment, and what each of them is awaiting, if anything."""

    def __init__(self) -> None:
        self.began = state.tasks.copy()
        self._awaits = {each: each.awaits for each in self.began}
        self._running_on: dict[RunQueue, list[Node]] = {}
        for worker in threads_of():
            if (current := worker.current) is not None:
                self.began[current] = worker.since
                self._awaits[current] = worker.blocked_on
                self._running_on.setdefault(worker.queue, []).append(current)
        self._awaited = set(self._awaits.values())

    def suspicion(self, running: Node) -> tuple[bool, bool, float]:
        """A sort key: first those that await no other, hold up some other, and ran longest."""
        has_queue = bool(running.queue.ready) and running in self._running_on.get(running.queue, ())
        wanted = running.successors or running.waiters or running in self._awaited or has_queue
        return self._awaits.get(running) is not None, not wanted, self.began[running]

    def describe(self, instruction: Node) -> Record:
        state, causes = self._state_and_causes(instruction)
        began = self.began.get(instruction)
        return brief(instruction) | {
            "state": state,
            "stream": instruction.queue.name,
            "seconds": None if began is None else seconds_since(began),
            "waits_for": [
                brief(cause) | {"reason": _reason(state, instruction, cause)}
                for cause in sorted(causes, key=lambda cause: cause.number)
            ],
        }

    def _state_and_causes(self, instruction: Node) -> tuple[str, list[Node]]:
        if instruction in self.began:
            awaited = self._awaits.get(instruction)
            return ("running", []) if awaited is None else ("blocked", [awaited])
        if instruction.state == LAUNCHED:
            return "launched", []
        if instruction.state == FINISHED:
            nest = instruction.nest
            return "ended", _first(instruction.predecessors or (nest.children if nest else ()))
        if instruction.state >= READY:
            return "queued", self._running_on.get(instruction.queue, [])[:_MAX_CAUSES]
        return "waiting", _first(instruction.predecessors or ())


def _first(causes: Iterable[Node]) -> list[Node]:
    return locked(lambda: list(islice(causes, _MAX_CAUSES)))  # the scheduler changes these sets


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
