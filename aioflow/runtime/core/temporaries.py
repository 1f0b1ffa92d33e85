"""Keeps idle threads from filling memory with temporaries that nothing can use yet.

In `for x in xs: total += f(x)` every `f(x)` is ready at once while the sums run one by one. When
the queue holds too much, such an op is made to wait for what all its consumers wait for anyway.
"""

from __future__ import annotations

from typing import Final

from aioflow.runtime.core.node import KERNEL, LAUNCHED, WAITING, Node

_SEARCH_STEPS: Final = 256


def postpone(ready: Node) -> bool:
    """Send `ready` back to waiting if that delays no result."""
    if not makes_temporary(ready):
        return False
    blockers = [each for each in _blockers(ready, ready.root, {}) if each.state != LAUNCHED]
    if not blockers:
        return False
    ready.follow(max(blockers, key=lambda older: older.number))
    ready.state = WAITING
    return True


def makes_temporary(node: Node) -> bool:
    if node.kind != KERNEL or len(node.writes) != 1:
        return False
    weight = node.writes[0].weight
    return weight is not None and weight.orphaned and not weight.nbytes


def _blockers(producer: Node, before: int, known: dict[Node, set[Node]]) -> set[Node]:
    """The nodes numbered below `before` that every use of `producer` has to wait for."""
    if producer not in known:
        known[producer] = set()
        common: set[Node] | None = None
        for consumer in producer.successors or ():
            waits = {older for older in consumer.predecessors or () if older.number < before}
            if len(known) < _SEARCH_STEPS and makes_temporary(consumer):
                waits |= _blockers(consumer, before, known)
            common = waits if common is None else common & waits
        known[producer] = common or set()
    return known[producer]
