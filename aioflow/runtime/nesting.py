"""Work that an instruction issues on things it declared takes that instruction's place.

Such work is ordered on a private record that the declaring ancestor keeps, so it waits neither for
that ancestor nor for its successors, and the ancestor retires only after it. Called under the lock.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aioflow.runtime import edges
from aioflow.runtime.errors import DeadlockError
from aioflow.runtime.resource import Record, Resource
from aioflow.runtime.states import FINISHED, NEW, RETIRED

if TYPE_CHECKING:
    from aioflow.runtime.instruction import Instruction

Records = tuple[Sequence[Record], Sequence[Record]]


class Nest:
    """An instruction's ties to the ancestors that it stands in for, and to its own nested work."""

    __slots__ = ("children", "holders", "private", "records")

    def __init__(self, records: Records) -> None:
        self.records = records  # what it is ordered on, as reads and writes
        self.holders: set[Instruction[Any]] = set()
        self.private: dict[Record, Record] = {}
        self.children: set[Instruction[Any]] = set()


def unretired(ancestor: Instruction[Any] | None) -> Instruction[Any] | None:
    while ancestor is not None and ancestor._state == RETIRED:
        ancestor = ancestor._parent
    return ancestor


def place(child: Instruction[Any]) -> Records:
    """The records that `child` is ordered on."""
    if child._state == NEW:
        parent = child._parent = unretired(child._parent)
        if parent is not None:
            child._root = parent._root
            holders: set[Instruction[Any]] = set()
            reads = [_record(child, record, holders, write=False) for record in child._reads]
            writes = [_record(child, record, holders, write=True) for record in child._writes]
            if holders:
                child._nest = Nest((reads, writes))
                child._nest.holders = holders
    return child._nest.records if child._nest else (child._reads, child._writes)


def refuse_cycle(child: Instruction[Any]) -> None:
    """Raise if `child` would wait for work that waits for an ancestor it holds back."""
    holders = _nest(child).holders
    oldest = min(holder._root for holder in holders)
    stack, seen = list(edges.predecessors(child)), set()
    while stack:
        earlier = stack.pop()
        if earlier in holders:
            raise DeadlockError(
                f"{child.name} takes the place of {earlier.name}, which issued it, but also needs "
                f"work that waits for {earlier.name}; declare all that it touches there"
            )
        if earlier._number >= oldest and earlier not in seen:
            seen.add(earlier)
            stack += edges.predecessors(earlier)


def hold_ancestors(child: Instruction[Any]) -> None:
    for holder in _nest(child).holders:
        _nest(holder).children.add(child)


def leave(child: Instruction[Any], retiring: list[Instruction[Any]]) -> Records:
    """Let go of the ancestors, adding those now free to `retiring`; returns the child's records."""
    nest = _nest(child)
    for holder in nest.holders:
        siblings = _nest(holder).children
        siblings.discard(child)
        if not siblings and holder._state == FINISHED:
            retiring.append(holder)
    return nest.records


def _record(
    child: Instruction[Any], record: Record, holders: set[Instruction[Any]], *, write: bool
) -> Record:
    ancestor = child._parent
    while ancestor is not None:
        if record in ancestor._writes or record in ancestor._reads:
            if write and record not in ancestor._writes:
                raise DeadlockError(
                    f"{child.name} writes something that {ancestor.name}, which issued it, only "
                    f"reads; add it to the writes of {ancestor.name}"
                )
            holders.add(ancestor)
            return _nest(ancestor).private.setdefault(record, Resource())
        ancestor = unretired(ancestor._parent)
    return record


def _nest(instruction: Instruction[Any]) -> Nest:
    if instruction._nest is None:
        instruction._nest = Nest((instruction._reads, instruction._writes))
    return instruction._nest
