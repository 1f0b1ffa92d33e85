"""Turns a task into a flat list of calls, for a small register machine.

Each call of the task gets a frame: a list of registers, which hold its arrays and numbers. A step
is a function, and a getter that takes its arguments from the frame.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence, Set
from functools import partial
from operator import itemgetter
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import numpy as np

from aioflow.devices import CPU, Device
from aioflow.devices.cpu.memory import POOLED_BYTES
from aioflow.devices.interface import Array
from aioflow.graphs.ir import DynamicView, Kind, Operand, RandomKey, Ref, Scratch, Slot, slots_of
from aioflow.graphs.passes import frame_ops
from aioflow.graphs.passes.backend import Backend, Frame, Unit
from aioflow.graphs.passes.fusion import Region
from aioflow.graphs.passes.memory_planner import MemoryPlanner
from aioflow.tensor import Layout, Scalar, Spec, kernels, layout

Step = tuple[Callable[..., object], Callable[[Frame], Sequence[Any]]]


class LoweredTask:
    """The first registers of its frame hold the arrays of `shared_slots`, which outlive it."""

    def __init__(
        self, regions: Sequence[Region], shared_slots: Sequence[Slot], backend: Backend
    ) -> None:
        nodes, shared = [node for region in regions for node in region.nodes], set(shared_slots)
        self.device = regions[0].device
        self.regions, self.shared_slots = regions, shared_slots
        self.units = _units(regions, shared, backend)
        self.calls: list[Step] = []
        self.starts: list[int] = []  # where each unit's calls begin, and where the last one's end
        self.random_keys: list[tuple[int, int]] = []  # a register, and which key goes into it
        self._frame: Frame = [None] * len(shared_slots)
        self._slot_registers = {slot: at for at, slot in enumerate(shared_slots)}
        self._workspace_register = self._new_register()
        self.backend_state = self._new_register()  # holds a dict that lasts as the workspace does
        self._planned: dict[tuple[Slot, Any], int] = {}  # registers of temporaries, by their view
        self._view_registers: dict[Slot, list[int]] = {}  # of the other slots
        self._scratch: dict[int, Scratch] = {}  # by register
        # These three go by the index in `calls`.
        self._under_errstate: dict[int, Step] = {}
        self._allocations: set[int] = set()
        self._releases: set[int] = set()
        self._planner = MemoryPlanner()
        # A user's op may keep its arguments, so they must not be in memory that is used again.
        unplanned = shared | {
            ref.slot
            for node in nodes
            if node.kind in (Kind.RETURNS_RESULT, Kind.CUSTOM)
            for ref in (*node.targets, *(node.refs if node.kind is Kind.CUSTOM else ()))
        }
        for slot in slots_of(nodes):
            slot.planned = slot not in unplanned
        last_uses = {slot: unit for unit in self.units for slot in unit.slots}
        for unit in self.units:
            self.starts.append(len(self.calls))
            dying = [slot for slot in unit.slots if last_uses[slot] is unit and slot not in shared]
            self._add(unit, dying)
        self.starts.append(len(self.calls))
        self.nbytes = self._planner.nbytes
        # The same work in fewer calls. A task runs these until one fails, and then `calls`.
        self.batched_calls: list[Step] = []
        self.units_of_batched_call: list[range] = []
        self._batch_calls(backend)
        self.interruptible = any(_is_interpreted(function) for function, _ in self.batched_calls)

    def slot_register(self, slot: Slot) -> int:
        """The register of a slot that is not in the workspace."""
        if slot not in self._slot_registers:
            self._slot_registers[slot] = self._new_register()
        return self._slot_registers[slot]

    def array_of(self, slot: Slot, frame: Frame) -> Array:
        if not slot.planned:
            return frame[self._slot_registers[slot]]
        spec, start = slot.spec, self._planner.offsets[slot]
        block = frame[self._workspace_register]
        return block[start : start + spec.nbytes].view(spec.dtype).reshape(spec.shape)

    def calls_of(self, units: range) -> list[Step]:
        return [self._under_errstate.get(at, self.calls[at]) for at in self._call_indices(units)]

    def allocations_of(self, units: range) -> list[Step]:
        return [self.calls[at] for at in self._call_indices(units) if at in self._allocations]

    def kernel_calls_of(self, units: range) -> list[Step]:
        """The calls that compute, without allocations, releases or an `errstate`."""
        indices = self._call_indices(units)
        left_out = self._allocations.intersection(indices) | self._releases.intersection(indices)
        return [self.calls[at] for at in indices if at not in left_out]

    def new_frame(self, block: Array) -> Frame:
        """A frame with its temporaries in `block`, as a template that each call copies."""
        frame = self._frame.copy()
        frame[self._workspace_register], frame[self.backend_state] = block, {}
        for (slot, view), register in self._planned.items():
            frame[register] = apply_view(self.device, self.array_of(slot, frame), view)
        for register, scratch in self._scratch.items():
            frame[register] = self.device._empty((scratch.size,), scratch.dtype)
            frame[register][...] = 0
        return frame

    def _call_indices(self, units: range) -> range:
        return range(self.starts[units.start], self.starts[units.stop])

    def _batch_calls(self, backend: Backend) -> None:
        start = 0
        for can_batch, group in itertools.groupby(self.units, backend.can_batch):
            units = range(start, start := start + len(list(group)))
            batched = backend.batched_call(units, self) if can_batch else None
            if batched is None:
                for at in units:
                    self.batched_calls += (calls := self.calls_of(range(at, at + 1)))
                    self.units_of_batched_call += [range(at, at + 1)] * len(calls)
                continue
            calls = [*self.allocations_of(units), (batched, frame_ops.whole_frame)]
            calls += [self.calls[at] for at in self._call_indices(units) if at in self._releases]
            self.batched_calls += calls
            self.units_of_batched_call += [units] * len(calls)

    def _add(self, unit: Unit, dying: list[Slot]) -> None:
        """Append a unit's calls. `dying` are the temporaries that it is the last to use."""
        node = unit.nodes[0]
        created = {ref.slot for each in unit.nodes for ref in each.targets[: each.num_results]}
        for slot in unit.slots:
            if slot not in created:
                continue
            if not slot.planned:
                if unit.call is not None:
                    self._allocations.add(len(self.calls))
                    self._allocate(slot)
            else:
                reused = self._reusable_operand(unit, dying)
                self._planner.place(slot, reused)
                if reused is not None:
                    dying.remove(reused)
        if unit.call is None:
            function = node.with_errstate(node.function)
            get_arguments = register_getter([self._register_for(each) for each in node.operands])
            self._add_frame_op(
                _assign, self.slot_register(node.targets[0].slot), function, get_arguments
            )
        else:
            function, arguments = unit.call
            get_arguments = register_getter([self._register_for(each) for each in arguments])
            if len(unit.nodes) == 1 and node.errstate:
                self._under_errstate[len(self.calls)] = node.with_errstate(function), get_arguments
            self.calls.append((function, get_arguments))
        for slot in dying:
            if not slot.planned:
                self._releases.add(len(self.calls))
                self._add_frame_op(
                    frame_ops.clear, [self.slot_register(slot), *self._view_registers.get(slot, ())]
                )
            else:
                self._planner.release(slot)

    def _allocate(self, slot: Slot) -> None:
        spec, register = slot.spec, self.slot_register(slot)
        if self.device is CPU and spec.nbytes < POOLED_BYTES:
            self._add_frame_op(frame_ops.allocate_small, register, spec.shape, spec.dtype)
        else:
            self._add_frame_op(_allocate, register, spec)

    def _reusable_operand(self, unit: Unit, dying: list[Slot]) -> Slot | None:
        """An operand that a lone elementwise op can overwrite with its result, saving cache."""
        node = unit.nodes[0]
        if len(unit.nodes) == 1 and node.kind is Kind.ELEMENTWISE and node.num_results:
            for ref in node.refs:
                if (
                    ref[1:] == node.targets[0][1:]
                    and ref.slot in dying
                    and ref.slot.planned
                    and all(other == ref for other in node.refs if other.slot is ref.slot)
                ):
                    return ref.slot
        return None

    def _register_for(self, operand: Operand) -> int:
        if type(operand) is Scalar:
            return self._new_register(operand.array)
        if type(operand) is RandomKey:
            self.random_keys.append((self._new_register(), operand.position))
            return self.random_keys[-1][0]
        if type(operand) is Scratch:
            self._scratch[register := self._new_register()] = operand
            return register
        assert type(operand) is Ref
        slot, view = operand.slot, operand.view
        if slot.planned:
            if (slot, view) not in self._planned:
                self._planned[slot, view] = self._new_register()
            return self._planned[slot, view]
        if view is None:
            return self.slot_register(slot)
        register, base = self._new_register(), self.slot_register(slot)
        self._view_registers.setdefault(slot, []).append(register)
        shape = slot.spec.shape or ()
        if len(shape) == 2 and view == layout.permute(layout.contiguous(shape), (1, 0)):
            self._add_frame_op(frame_ops.transpose, register, base)  # 4x as fast as a general view
        elif self.device is CPU and type(view) is Layout and slot.spec.dtype is not None:
            size = slot.spec.dtype.itemsize
            start, strides = view.offset * size, tuple(size * each for each in view.strides)
            self._add_frame_op(frame_ops.view_on_cpu, register, base, view.shape, start, strides)
        else:
            self._add_frame_op(_take_view, register, base, self.device, view)
        return register

    def _new_register(self, value: Any = None) -> int:
        self._frame.append(value)
        return len(self._frame) - 1

    def _add_frame_op(self, function: Callable[..., None], *bound: Any) -> None:
        self.calls.append((partial(function, *bound), frame_ops.whole_frame))


def apply_view(device: Device, array: Array, view: DynamicView | Layout | None) -> Array:
    if isinstance(view, DynamicView):
        return view.take(apply_view(device, array, view.parent))
    return array if view is None else device._view(array, *view)


def _units(regions: Sequence[Region], shared: Set[Slot], backend: Backend) -> list[Unit]:
    users = Counter(slot for region in regions for slot in slots_of(region.nodes))
    units = []
    for region in regions:
        nodes, slots = region.nodes, slots_of(region.nodes)
        inner = {slot for slot in slots if users[slot] == 1 and slot not in shared}
        # A slot that is used through a view has to be in memory.
        inner -= {ref.slot for node in nodes for ref in (*node.refs, *node.targets) if ref.view}
        if (call := backend.region_call(nodes, inner)) is not None:
            stored = {each.slot: None for each in call.arguments if type(each) is Ref}
            units.append(Unit(nodes, call, list(stored)))
            continue
        for node in nodes:
            allocates = node.kind in (Kind.RETURNS_RESULT, Kind.CUSTOM)
            call = None if allocates else backend.node_call(node)
            units.append(Unit([node], call, list(slots_of([node]))))
    return units


def register_getter(registers: Sequence[int]) -> Callable[[Frame], Sequence[Any]]:
    if len(registers) > 1:
        return itemgetter(*registers)
    return itemgetter(slice(registers[0], registers[0] + 1) if registers else slice(0))


def _is_interpreted(function: Any) -> bool:
    """Whether it is Python code, in which a signal handler can run."""
    function = function.func if isinstance(function, partial) else function
    return not isinstance(function, (BuiltinFunctionType, MethodDescriptorType, np.ufunc))


def _allocate(register: int, spec: Spec, frame: Frame) -> None:
    frame[register] = kernels.allocate(spec)


def _assign(
    register: int, function: Callable[..., Array], get_arguments: Any, frame: Frame
) -> None:
    frame[register] = function(*get_arguments(frame))


def _take_view(
    register: int, base: int, device: Device, view: DynamicView | Layout, frame: Frame
) -> None:
    frame[register] = apply_view(device, frame[base], view)
