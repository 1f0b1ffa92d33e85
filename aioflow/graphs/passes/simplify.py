"""Drops the ops whose results nobody needs, and those that repeat an earlier one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from aioflow.graphs.ir import Kind, Node, Operand, Ref, Slot
from aioflow.tensor import OPS, Scalar


def eliminate_dead_code(nodes: Sequence[Node], results: Sequence[Ref]) -> list[Node]:
    needed = {each.slot for each in results}
    kept = []
    for node in reversed(nodes):
        if node.kind is Kind.CALL_OUT or any(
            each.slot.external or each.slot in needed for each in node.targets
        ):
            needed.update(each.slot for each in (*node.refs, *node.targets))
            kept.append(node)
    return kept[::-1]


def eliminate_common_subexpressions(
    nodes: Sequence[Node], results: Sequence[Ref]
) -> tuple[list[Node], list[Ref]]:
    """The remaining nodes, and the results with their slots renamed.

    Only slots that are written once are merged, and never two results, which must not share memory.
    """
    writes_left = Counter(each.slot for node in nodes for each in node.targets)
    written_once = {slot for slot, count in writes_left.items() if count == 1}
    returned = {each.slot for each in results}
    merged: dict[Slot, Slot] = {}
    seen: dict[Hashable, Slot] = {}
    kept = []

    def renamed(each: Any) -> Any:
        moved = type(each) is Ref and each.slot in merged
        return each._replace(slot=merged[each.slot]) if moved else each

    for node in nodes:
        if any(each.slot in merged for each in node.refs):
            node.set_operands([renamed(each) for each in node.operands])
        if node.cse_key is not None and (slot := node.targets[0].slot) in written_once:
            same = _source_of_copy(node, writes_left) if slot not in returned else None
            values = [_value_key(each, writes_left) for each in node.operands]
            key = node.cse_key, frozenset((node.errstate or {}).items()), *values
            same = same or _first_with_key(seen, key, slot)
            if same is not slot and not (slot in returned and same in returned):
                merged[slot] = same
                if slot in returned:
                    returned.add(same)
                continue
        for each in node.targets:
            writes_left[each.slot] -= 1
        kept.append(node)
    return kept, [renamed(each) for each in results]


def _source_of_copy(node: Node, writes_left: Counter[Slot]) -> Slot | None:
    """The slot of which `node` makes a plain copy, if nothing writes to that slot later."""
    if node.kind is Kind.ELEMENTWISE and node.op in (OPS["copy"], OPS["astype"]) and node.refs:
        source, target = node.refs[0], node.targets[0]
        if source.view is None and source[2:] == target[2:] and not writes_left[source.slot]:
            return source.slot
    return None


def _value_key(operand: Operand, writes_left: Counter[Slot]) -> Hashable:
    """Equal for equal values. The count of writes to come tells a slot's versions apart."""
    if type(operand) is Ref:
        return operand, writes_left[operand.slot]
    if type(operand) is Scalar:
        return type(operand.array).__name__, repr(operand.array)
    return operand


def _first_with_key(seen: dict[Hashable, Slot], key: Hashable, slot: Slot) -> Slot:
    try:
        return seen.setdefault(key, slot)
    except TypeError:  # an `@af.op` may have an unhashable argument
        return slot
