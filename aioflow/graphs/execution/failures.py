"""Goes on with a task after a failure, so that this spoils only what depends on it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from aioflow.devices.interface import Array
from aioflow.graphs.ir import Node, Operand, Ref, Slot
from aioflow.graphs.passes.backend import Frame, Unit
from aioflow.graphs.passes.lowering import Instruction as Step
from aioflow.graphs.passes.lowering import LoweredTask, apply_view
from aioflow.runtime import Failure, current_node, new_failure
from aioflow.runtime import Node as Issued
from aioflow.tensor import Buffer

Spoilt = dict[Slot, Failure]


def mark_failed(error: Exception, units: Sequence[Unit]) -> Spoilt:
    """All that these units write, since nothing says how far they got."""
    nodes = [node for unit in units for node in unit.nodes]
    return dict.fromkeys(_written(nodes), _failure(nodes, error))


def finish(
    lowered: LoweredTask, first: int, frame: Frame, shared_slots: dict[int, Buffer], spoilt: Spoilt
) -> None:
    """Run the units from `first` on, and mark the buffers of the `ports` that the task writes."""
    for at, unit in enumerate(lowered.units[first:], first):
        own = range(at, at + 1)
        if len(unit.nodes) > 1 and _inherited(unit.nodes, spoilt):
            _run(unit.nodes, lowered.allocations_of(own), frame, {})
            _run_apart(lowered, unit, frame, spoilt)
        else:
            _run(unit.nodes, lowered.calls_of(own), frame, spoilt)
    for buffer in shared_slots.values():
        buffer.failure = None
    for at, buffer in shared_slots.items():  # two of them may lie in one buffer
        buffer.failure = spoilt.get(lowered.shared_slots[at], buffer.failure)


def running() -> Issued:
    found = current_node()
    assert found is not None
    return found


def _run_apart(lowered: LoweredTask, unit: Unit, frame: Frame, spoilt: Spoilt) -> None:
    """A fused region node by node, as some of its results may not need what is spoilt."""
    arrays: dict[Slot, Array] = {}

    def array(operand: Operand) -> Array:
        if type(operand) is not Ref:
            return operand.array  # type: ignore[union-attr]
        slot, spec = operand.slot, operand.slot.spec
        if slot not in arrays and slot in unit.slots:
            arrays[slot] = lowered.array_of(slot, frame)
        elif slot not in arrays:
            arrays[slot] = lowered.device._empty(spec.shape, spec.dtype)  # type: ignore[arg-type]
        return apply_view(lowered.device, arrays[slot], operand.view)

    for node in unit.nodes:
        operands = [*node.targets, *node.operands]
        call = node.with_errstate(node.function), lambda _, all=operands: [*map(array, all)]
        _run([node], [call], frame, spoilt)


def _run(nodes: Sequence[Node], calls: Iterable[Step], frame: Frame, spoilt: Spoilt) -> None:
    failure = _inherited(nodes, spoilt)
    try:
        for function, get_arguments in () if failure else calls:
            function(*get_arguments(frame))
    except Exception as error:
        failure = _failure(nodes, error)
    for slot in _written(nodes):
        if failure is None:
            spoilt.pop(slot, None)
        else:
            spoilt[slot] = failure


def _failure(nodes: Sequence[Node], error: Exception) -> Failure:
    instruction = running()
    launcher = instruction.queue.launcher
    if launcher is not None and launcher.explain(instruction, error) is not None:
        raise error  # the device is lost
    if len(nodes) == 1 or not getattr(error, "__notes__", None):
        nodes[-1].annotate(error)
    return new_failure(instruction, error).report()


def _inherited(nodes: Sequence[Node], spoilt: Spoilt) -> Failure | None:
    read = (slot for node in nodes for slot in node.reads())
    return next((spoilt[slot] for slot in read if slot in spoilt), None)


def _written(nodes: Sequence[Node]) -> list[Slot]:
    return [ref.slot for node in nodes for ref in node.targets]
