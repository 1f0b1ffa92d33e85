"""The tree of scopes, and the nodes and failures that each one owns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from aioflow.runtime.core.node import COLLECTIVE, Node

if TYPE_CHECKING:
    from aioflow.runtime.core.failure import Failure


class Owner:
    """A scope, as the scheduler sees it."""

    def __init__(self, shield: bool, deadline: Any) -> None:
        self.token = object()  # stands for it without keeping its task alive
        self.shield = shield
        self.deadline = deadline  # an `asyncio.Timeout`, or None
        self.boundary: Any = None  # a `generator_scope.Boundary`, if it is in an async generator
        self.outer: Owner | None = None
        self.inner: set[Owner] = set()
        self.pending: dict[Node, None] = {}
        self.failures: dict[Failure, None] = {}
        self.failed_writes: list[Failure] | None = None  # persistent ones; `WorkGroup` only
        self.cancelled = False
        self.closed = False

    def open(self, around: Owner | None) -> None:
        outer = self.outer = still_open(around)
        if outer is not None:
            outer.inner.add(self)
            self.cancelled = outer.cancelled and not self.shield

    def close(self) -> None:
        """Hand whatever is left to the scope around this one."""
        self.closed = True
        outer = still_open(self.outer)
        for inner in self.inner:
            inner.outer = outer
        for failure in list(self.failures):
            failure.owner = outer
        for node in self.pending:
            node.owner = outer
        if outer is not None:
            outer.inner.discard(self)
            outer.inner |= self.inner
            outer.failures.update(self.failures)
            outer.pending.update(self.pending)
        self.inner, self.failures, self.pending = set(), {}, {}
        self.failed_writes = None

    def family(self, shielded: bool) -> list[Owner]:
        """This scope and those inside it, with or without the shielded ones."""
        found, at = [self], 0
        while at < len(found):
            found += [inner for inner in found[at].inner if shielded or not inner.shield]
            at += 1
        return found

    def unfinished(self) -> list[Node]:
        return [node for each in self.family(True) for node in each.pending if not node.done]


def adopt(new: Node) -> None:
    """Add `new` to its scope or, if that has closed, to the nearest open one around it."""
    owner = new.owner = still_open(new.owner)
    if owner is not None and owner.cancelled and new.kind == COLLECTIVE:
        new.owner = None
    elif owner is not None:
        owner.pending[new] = None
        new.cancelling = new.cancelling or owner.cancelled


def for_caller(entered: Owner | None) -> Owner | None:
    """The scope that the calling code is in, given the one that its context last `entered`."""
    if entered is None or entered.boundary is None:
        return entered
    owner: Owner | None = entered.boundary.owner_for_caller(entered)
    return owner


def still_open(owner: Owner | None) -> Owner | None:
    while owner is not None and owner.closed:
        owner = owner.outer
    return owner


def surrounding(innermost: Owner | None) -> list[Owner]:
    """The open scopes from `innermost` outwards."""
    found = []
    owner = still_open(innermost)
    while owner is not None:
        found.append(owner)
        owner = still_open(owner.outer)
    return found


def not_needed_by(shielded: list[Node], exposed: list[Node]) -> list[Node]:
    """`exposed`, less what produces an input of `shielded`, which could not run without it."""
    needed, stack = set(shielded), list(shielded)
    while stack:
        consumer = stack.pop()
        for earlier in consumer.predecessors or ():
            feeds = earlier in consumer.inputs or any(
                record.is_spoilable() and record in consumer.reads for record in earlier.writes
            )
            if feeds and earlier not in needed:
                needed.add(earlier)
                stack.append(earlier)
    return [node for node in exposed if node not in needed]
