"""Goes on with a task after a failure, skipping only the ops that depend on it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from aioflow.devices.interface import Array
from aioflow.graphs.ir import Node, Operand, Ref, Slot
from aioflow.graphs.passes.backend import Frame, Unit
from aioflow.graphs.passes.lowering import LoweredTask, Step, apply_view
from aioflow.runtime import Failure, current_node, new_failure
from aioflow.runtime import Node as Instruction

FailedSlots = dict[Slot, Failure]


def fail_units(error: Exception, units: Sequence[Unit]) -> FailedSlots:
    """Fails all that these units write, since nothing says how far their one call got."""
    nodes = [node for unit in units for node in unit.nodes]
    return dict.fromkeys(_written(nodes), _failure(nodes, error))


def run_unaffected(lowered: LoweredTask, first: int, frame: Frame, failed: FailedSlots) -> None:
    """Run the units from `first` on, one by one, and keep `failed` up to date."""
    for at, unit in enumerate(lowered.units[first:], first):
        own = range(at, at + 1)
        if len(unit.nodes) > 1 and _failed_input(unit.nodes, failed):
            _run(unit.nodes, lowered.allocations_of(own), frame, {})
            _run_unfused(lowered, unit, frame, failed)
        else:
            _run(unit.nodes, lowered.calls_of(own), frame, failed)


def running_instruction() -> Instruction:
    found = current_node()
    assert found is not None
    return found


def _run_unfused(lowered: LoweredTask, unit: Unit, frame: Frame, failed: FailedSlots) -> None:
    """A fused region node by node, since some of its results may not need the failed input."""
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
        _run([node], [call], frame, failed)


def _run(nodes: Sequence[Node], calls: Iterable[Step], frame: Frame, failed: FailedSlots) -> None:
    failure = _failed_input(nodes, failed)
    try:
        for function, get_arguments in () if failure else calls:
            function(*get_arguments(frame))
    except Exception as error:
        failure = _failure(nodes, error)
    for slot in _written(nodes):
        if failure is None:
            failed.pop(slot, None)
        else:
            failed[slot] = failure


def _failure(nodes: Sequence[Node], error: Exception) -> Failure:
    instruction = running_instruction()
    launcher = instruction.queue.launcher
    if launcher is not None and launcher.explain(instruction, error) is not None:
        raise error  # the device is lost
    if len(nodes) == 1 or not getattr(error, "__notes__", None):
        nodes[-1].annotate(error)
    return new_failure(instruction, error).report()


def _failed_input(nodes: Sequence[Node], failed: FailedSlots) -> Failure | None:
    read = (slot for node in nodes for slot in node.reads())
    return next((failed[slot] for slot in read if slot in failed), None)


def _written(nodes: Sequence[Node]) -> list[Slot]:
    return [ref.slot for node in nodes for ref in node.targets]
