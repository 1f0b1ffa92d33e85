"""Keeps idle threads from filling memory with temporaries that nothing can use yet.

In `for x in xs: total += f(x)` every `f(x)` is ready at once while the sums run one by one. When
the queue holds too much, such an op is made to wait for what all its consumers wait for anyway.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from aioflow.runtime import edges
from aioflow.runtime.states import KERNEL, LAUNCHED, WAITING

if TYPE_CHECKING:
    from aioflow.runtime.instruction import Instruction

_SEARCH_STEPS = 256


def postpone(ready: Instruction[Any]) -> bool:
    """Send `ready` back to waiting if that delays no result. Called under the lock."""
    if not _makes_temporary(ready):
        return False
    blockers = [each for each in _blockers(ready, ready._root, {}) if each._state != LAUNCHED]
    if not blockers:
        return False
    blocker = max(blockers, key=lambda older: older._number)
    edges.add_successor(blocker, ready)
    ready._predecessors = {blocker, *edges.predecessors(ready)}  # on a device, those in flight
    ready._state = WAITING
    return True


def _makes_temporary(instruction: Instruction[Any]) -> bool:
    if instruction._kind != KERNEL or len(instruction._writes) != 1:
        return False
    weight = instruction._writes[0].weight
    return weight is not None and weight.orphaned and not weight.nbytes


def _blockers(
    producer: Instruction[Any], before: int, known: dict[Instruction[Any], set[Instruction[Any]]]
) -> set[Instruction[Any]]:
    """The instructions numbered below `before` that every use of `producer` has to wait for."""
    if producer not in known:
        known[producer] = set()
        per_consumer = []
        for consumer in edges.successors(producer):
            waits = {older for older in edges.predecessors(consumer) if older._number < before}
            if len(known) < _SEARCH_STEPS and _makes_temporary(consumer):
                waits |= _blockers(consumer, before, known)
            per_consumer.append(waits)
        if per_consumer:
            known[producer] = set.intersection(*per_consumer)
    return known[producer]
