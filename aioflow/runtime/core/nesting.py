"""Orders the work that a running instruction issues on its own `reads` and `writes`.

Queued as usual, such work would wait for its issuer, which may be awaiting it. So it "takes the
issuer's place": it is ordered on private records that the issuer keeps, waits neither for the
issuer nor for its successors, and the issuer retires only after it.
"""

from __future__ import annotations

from aioflow.runtime.core.node import Node, unretired
from aioflow.runtime.core.record import Record
from aioflow.runtime.errors import DeadlockError


class Nest:
    """The extra state of a node that is nested work, has nested work, or both."""

    def __init__(self, reads: tuple[Record, ...], writes: tuple[Record, ...]) -> None:
        self.reads = reads  # this and the next are the records that it is ordered on
        self.writes = writes
        self.holders: set[Node] = set()  # ancestors whose private records it uses
        self.private: dict[Record, Record] = {}  # what its children use for each of its records
        self.children: set[Node] = set()  # nested work that must retire before it does


def place(child: Node) -> None:
    """Give `child` a nest if it takes an ancestor's place. Raises if it could never run there."""
    parent = child.parent = unretired(child.parent)
    if parent is None:
        return
    child.root = max(parent.root, 0)  # what background work issues is ordinary work
    holders: set[Node] = set()
    reads = tuple([_record(child, record, holders, False) for record in child.reads])
    writes = tuple([_record(child, record, holders, True) for record in child.writes])
    if holders:
        nest = Nest(reads, writes)
        nest.holders = holders
        _refuse_cycle(child, nest)
        child.nest = nest


def hold_ancestors(child: Node, nest: Nest) -> None:
    for holder in nest.holders:
        nest_of(holder).children.add(child)


def nest_of(node: Node) -> Nest:
    if node.nest is None:
        node.nest = Nest(node.reads, node.writes)
    return node.nest


def _refuse_cycle(child: Node, nest: Nest) -> None:
    """Raise if `child` would wait for work that waits for an ancestor it holds back."""
    oldest = min([holder.root for holder in nest.holders])
    stack = list(child.inputs)
    for record in nest.reads + nest.writes:
        if record.writer is not None:
            stack.append(record.writer)
    for record in nest.writes:
        stack.extend(record.readers or ())
    seen: set[Node] = set()
    while stack:
        earlier = stack.pop()
        if earlier in nest.holders:
            raise DeadlockError(
                f"{child.name} takes the place of {earlier.name}, which issued it, but also needs "
                f"work that waits for {earlier.name}; declare all that it touches there"
            )
        if earlier.number >= oldest and earlier not in seen:
            seen.add(earlier)
            stack.extend(earlier.predecessors or ())


def _record(child: Node, record: Record, holders: set[Node], write: bool) -> Record:
    """The private record of the nearest ancestor that declared `record`, or else `record`."""
    ancestor = child.parent
    while ancestor is not None:
        if record in ancestor.writes or record in ancestor.reads:
            if write and record not in ancestor.writes:
                raise DeadlockError(
                    f"{child.name} writes something that {ancestor.name}, which issued it, only "
                    f"reads; add it to the writes of {ancestor.name}"
                )
            holders.add(ancestor)
            return nest_of(ancestor).private.setdefault(record, Record())
        ancestor = unretired(ancestor.parent)
    return record
