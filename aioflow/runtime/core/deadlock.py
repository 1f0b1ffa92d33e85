"""Raises `DeadlockError` when an instruction waits for work that depends on that instruction.

Each such wait is checked as it begins, so a cycle through several streams is caught by whichever
wait would close it. `indirect_waits` looks after those that cannot be checked then.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from aioflow.runtime.callsite import format_line
from aioflow.runtime.core.node import FINISHED, RUNNING, Node
from aioflow.runtime.core.pool import WorkerPool
from aioflow.runtime.core.run_queue import Worker
from aioflow.runtime.errors import DeadlockError

_MOST_NAMED = 20


def refuse_block(pool: WorkerPool, worker: Worker, target: Node) -> None:
    """Raise if `target` cannot finish while `worker` blocks."""
    queue = worker.queue
    last_thread = not queue.pooled or (
        queue.blocked + 1 >= len(queue.workers) and not pool.has_room()
    )
    for needed in needs(pool, target):
        if needed is worker.current:
            raise _waits_for_itself(needed, target)
        has_thread = queue.pooled and needed.state == RUNNING
        if needed.queue is queue and last_thread and needed.state < FINISHED and not has_thread:
            raise DeadlockError(
                f"waiting for {target.name} blocks {queue.describe()}, which has yet to run "
                f"{needed.name} (issued at {format_line(needed.callsite)}); "
                "await it from a coroutine, or give it another stream"
            )


def begin_await(pool: WorkerPool, waiter: Node, target: Node) -> None:
    """Raise if `target` needs the coroutine `waiter` to finish."""
    if waiter in needs(pool, target):
        raise _waits_for_itself(waiter, target)
    waiter.awaits = target


def end_await(waiter: Node) -> None:
    waiter.awaits = None


def needs(pool: WorkerPool, target: Node) -> Iterator[Node]:
    """`target` and every node that it waits for, directly or not."""
    blocked = _blocked_workers(pool)
    stack, seen = [] if target.done else [target], {target}
    while stack:
        needed = stack.pop()
        yield needed
        for each in _ahead_of(needed, blocked, to_retire=needed is not target):
            if each not in seen:
                seen.add(each)
                stack.append(each)


class CycleSearch:
    """Finds wait-for paths back to `waiter`, `indirect` waits included. Use it under the lock."""

    def __init__(
        self, pool: WorkerPool, waiter: Node, indirect: Callable[[Node], list[Node]]
    ) -> None:
        self._blocked, self._waiter, self._indirect = _blocked_workers(pool), waiter, indirect
        # Results are kept between calls of `through`: one waiter may have thousands of waits.
        self._dead_ends: set[Node] = set()
        self._found: dict[Node, Node] = {}  # the next step towards the waiter

    def through(self, targets: Iterable[Node]) -> list[Node]:
        """The waiter and the nodes that lead back to it from one of `targets`, or nothing."""
        waiter, found = self._waiter, self._found
        came_from: dict[Node, Node | None] = {each: None for each in targets if not each.done}
        stack = [(each, False) for each in came_from]
        while stack:
            node, to_retire = stack.pop()
            if node is waiter or node in found:
                while (earlier := came_from[node]) is not None:
                    found[earlier], node = node, earlier
                cycle = [waiter]
                while node is not waiter and len(cycle) <= _MOST_NAMED:
                    cycle.append(node)
                    node = found[node]
                return cycle
            if node not in self._dead_ends:
                for step in self._steps(node, to_retire):
                    if step[0] not in came_from:
                        came_from[step[0]] = node
                        stack.append(step)
        self._dead_ends.update(came_from)
        return []

    def _steps(self, node: Node, to_retire: bool) -> list[tuple[Node, bool]]:
        ahead = _ahead_of(node, self._blocked, to_retire=to_retire)
        ahead += [each for each in self._indirect(node) if not each.done]
        if node.state < FINISHED and not node.queue.pooled:
            occupants = [worker.current for worker in node.queue.workers]
            ahead += [each for each in occupants if each is not None and each is not node]
        before, nested = node.predecessors or (), node.nest.children if node.nest else ()
        return [(each, each in before or (to_retire and each in nested)) for each in ahead]


def describe_cycle(cycle: list[Node]) -> str:
    lines = [
        f"  {each.name} (issued at {format_line(each.callsite)})"
        if each.callsite
        else f"  {each.name}"
        for each in cycle[:_MOST_NAMED]
    ]
    if len(cycle) > _MOST_NAMED:
        lines.append("  ...")
    heading = (
        f"{cycle[0].name} waits for itself. Each waits for the next, and the last for the first"
    )
    return f"{heading}:\n" + "\n".join(lines)


def _blocked_workers(pool: WorkerPool) -> list[Worker]:
    return [worker for worker in pool.workers.values() if worker.blocked_on is not None]


def _ahead_of(needed: Node, blocked: list[Worker], *, to_retire: bool) -> list[Node]:
    """The nodes that `needed` directly waits for: to finish or, if `to_retire`, to retire."""
    further = list(needed.predecessors or ())
    if needed.queue.poller is not None:
        further += needed.queue.poller.ahead_of(needed)
    if to_retire and needed.nest is not None:
        further += needed.nest.children
    waits = [needed.awaits]
    if needed.state < FINISHED:
        waits += [
            worker.blocked_on
            for worker in blocked
            if worker.current is needed
            or (worker.queue is needed.queue and not worker.queue.pooled)
        ]
    return further + [awaited for awaited in waits if awaited is not None and not awaited.done]


def _waits_for_itself(waiter: Node, target: Node) -> DeadlockError:
    what = "itself" if waiter is target else f"{target.name}, which cannot finish before it does"
    return DeadlockError(
        f"{waiter.name} (issued at {format_line(waiter.callsite)}) waits for {what}"
    )
