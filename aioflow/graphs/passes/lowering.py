"""Turns a task into a flat list of calls on a frame: a list of arrays and numbers."""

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

Instruction = tuple[Callable[..., object], Callable[[Frame], Sequence[Any]]]


class LoweredTask:
    """The frame starts with the arrays of `ports`, the slots that the task shares with others."""

    def __init__(
        self, regions: Sequence[Region], shared_slots: Sequence[Slot], backend: Backend
    ) -> None:
        nodes, shared = [node for region in regions for node in region.nodes], set(shared_slots)
        self.device = regions[0].device
        self.regions, self.shared_slots = regions, shared_slots
        self.calls: list[Instruction] = []
        self.units = _units(regions, shared, backend)
        self.starts: list[int] = []  # of each unit's calls, and the end of the last
        self.random_keys: list[
            tuple[int, int]
        ] = []  # places in the frame, and the keys to put there
        self._frame: Frame = [None] * len(self.shared_slots)
        self._bases = {slot: place for place, slot in enumerate(self.shared_slots)}
        self._block = self._new_place()  # the workspace's
        self.notes = self._new_place()  # a dict for what a backend keeps with the workspace
        self._guarded: dict[int, Instruction] = {}  # calls again, under their traced `errstate`
        self._scratch: dict[int, Scratch] = {}
        self._allocations: set[int] = set()  # these two list calls
        self._releases: set[int] = set()
        self._planned: dict[tuple[Slot, Any], int] = {}
        self._loose_views: dict[Slot, list[int]] = {}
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
            spent = [slot for slot in unit.slots if last_uses[slot] is unit and slot not in shared]
            self._add(unit, spent)
        self.starts.append(len(self.calls))
        self.nbytes = self._planner.nbytes
        # The same work in fewer calls, each with the units that it covers.
        self.batched_calls: list[Instruction] = []
        self.covered: list[range] = []
        self._join_stretches(backend)
        self.interruptible = any(_is_interpreted(function) for function, _ in self.batched_calls)

    def base(self, slot: Slot) -> int:
        """The place of a slot that is not planned."""
        if slot not in self._bases:
            self._bases[slot] = self._new_place()
        return self._bases[slot]

    def array_of(self, slot: Slot, frame: Frame) -> Array:
        if not slot.planned:
            return frame[self._bases[slot]]
        spec, start = slot.spec, self._planner.offsets[slot]
        return frame[self._block][start : start + spec.nbytes].view(spec.dtype).reshape(spec.shape)

    def calls_of(self, units: range) -> list[Instruction]:
        return [self._guarded.get(at, self.calls[at]) for at in self._numbers(units)]

    def allocations_of(self, units: range) -> list[Instruction]:
        return [self.calls[at] for at in self._numbers(units) if at in self._allocations]

    def kernel_calls_of(self, units: range) -> list[Instruction]:
        """Their calls but for those that allocate and release, and under no `errstate`."""
        numbers = self._numbers(units)
        left_out = self._allocations.intersection(numbers) | self._releases.intersection(numbers)
        return [self.calls[at] for at in numbers if at not in left_out]

    def new_frame(self, block: Array) -> Frame:
        """A frame with its temporaries in `block`, of which each call takes a copy."""
        frame = self._frame.copy()
        frame[self._block], frame[self.notes] = block, {}
        for (slot, view), place in self._planned.items():
            frame[place] = apply_view(self.device, self.array_of(slot, frame), view)
        for place, scratch in self._scratch.items():
            frame[place] = self.device._empty((scratch.size,), scratch.dtype)
            frame[place][...] = 0
        return frame

    def _numbers(self, units: range) -> range:
        return range(self.starts[units.start], self.starts[units.stop])

    def _join_stretches(self, backend: Backend) -> None:
        start = 0
        for can_batch, group in itertools.groupby(self.units, backend.can_batch):
            covered = range(start, start := start + len(list(group)))
            batched_call = backend.batched_call(covered, self) if can_batch else None
            if batched_call is None:
                for at in covered:
                    self.batched_calls += (calls := self.calls_of(range(at, at + 1)))
                    self.covered += [range(at, at + 1)] * len(calls)
                continue
            calls = [*self.allocations_of(covered), (batched_call, frame_ops.whole_frame)]
            calls += [self.calls[at] for at in self._numbers(covered) if at in self._releases]
            self.batched_calls += calls
            self.covered += [covered] * len(calls)

    def _add(self, unit: Unit, spent: list[Slot]) -> None:
        node = unit.nodes[0]
        made = {ref.slot for each in unit.nodes for ref in each.targets[: each.num_results]}
        for slot in unit.slots:
            if slot not in made:
                continue
            if not slot.planned:
                if unit.call is not None:
                    self._allocations.add(len(self.calls))
                    self._allocate(slot)
            else:
                over = self._to_write_over(unit, spent)
                self._planner.place(slot, over)
                if over is not None:
                    spent.remove(over)
        if unit.call is None:
            function = node.with_errstate(node.function)
            get_arguments = register_getter([self._place(each) for each in node.operands])
            self._on_frame(_assign, self.base(node.targets[0].slot), function, get_arguments)
        else:
            function, arguments = unit.call
            get_arguments = register_getter([self._place(each) for each in arguments])
            if len(unit.nodes) == 1 and node.errstate:
                self._guarded[len(self.calls)] = node.with_errstate(function), get_arguments
            self.calls.append((function, get_arguments))
        for slot in spent:
            if not slot.planned:
                self._releases.add(len(self.calls))
                self._on_frame(
                    frame_ops.forget, [self.base(slot), *self._loose_views.get(slot, ())]
                )
            else:
                self._planner.release(slot)

    def _allocate(self, slot: Slot) -> None:
        spec, place = slot.spec, self.base(slot)
        if self.device is CPU and spec.nbytes < POOLED_BYTES:
            self._on_frame(frame_ops.allocate_small, place, spec.shape, spec.dtype)
        else:
            self._on_frame(_allocate, place, spec)

    def _to_write_over(self, unit: Unit, spent: list[Slot]) -> Slot | None:
        """An operand of a lone elementwise op that is not needed again: it is in the cache."""
        node = unit.nodes[0]
        if len(unit.nodes) == 1 and node.kind is Kind.ELEMENTWISE and node.num_results:
            for ref in node.refs:
                if (
                    ref[1:] == node.targets[0][1:]
                    and ref.slot in spent
                    and ref.slot.planned
                    and all(other == ref for other in node.refs if other.slot is ref.slot)
                ):
                    return ref.slot
        return None

    def _place(self, operand: Operand) -> int:
        if type(operand) is Scalar:
            return self._new_place(operand.array)
        if type(operand) is RandomKey:
            self.random_keys.append((self._new_place(), operand.position))
            return self.random_keys[-1][0]
        if type(operand) is Scratch:
            self._scratch[place := self._new_place()] = operand
            return place
        assert type(operand) is Ref
        slot, view = operand.slot, operand.view
        if slot.planned:
            if (slot, view) not in self._planned:
                self._planned[slot, view] = self._new_place()
            return self._planned[slot, view]
        if view is None:
            return self.base(slot)
        place = self._new_place()
        self._loose_views.setdefault(slot, []).append(place)
        shape = slot.spec.shape or ()
        if len(shape) == 2 and view == layout.permute(layout.contiguous(shape), (1, 0)):
            self._on_frame(frame_ops.transpose, place, self.base(slot))  # a quarter of the time
        elif self.device is CPU and type(view) is Layout and slot.spec.dtype is not None:
            size = slot.spec.dtype.itemsize
            start, strides = view.offset * size, tuple(size * each for each in view.strides)
            self._on_frame(
                frame_ops.view_on_cpu, place, self.base(slot), view.shape, start, strides
            )
        else:
            self._on_frame(_take_view, place, self.base(slot), self.device, view)
        return place

    def _new_place(self, value: Any = None) -> int:
        self._frame.append(value)
        return len(self._frame) - 1

    def _on_frame(self, function: Callable[..., None], *settled: Any) -> None:
        self.calls.append((partial(function, *settled), frame_ops.whole_frame))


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
        inner -= {ref.slot for node in nodes for ref in (*node.refs, *node.targets) if ref.view}
        if (call := backend.region_call(nodes, inner)) is not None:
            stored = {each.slot: None for each in call.arguments if type(each) is Ref}
            units.append(Unit(nodes, call, list(stored)))
            continue
        for node in nodes:
            call = (
                None if node.kind in (Kind.RETURNS_RESULT, Kind.CUSTOM) else backend.node_call(node)
            )
            units.append(Unit([node], call, list(slots_of([node]))))
    return units


def register_getter(places: Sequence[int]) -> Callable[[Frame], Sequence[Any]]:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _is_interpreted(function: Any) -> bool:
    function = function.func if isinstance(function, partial) else function
    return not isinstance(function, (BuiltinFunctionType, MethodDescriptorType, np.ufunc))


def _allocate(place: int, spec: Spec, frame: Frame) -> None:
    frame[place] = kernels.allocate(spec)


def _assign(place: int, function: Callable[..., Array], get_arguments: Any, frame: Frame) -> None:
    frame[place] = function(*get_arguments(frame))


def _take_view(
    place: int, base: int, device: Device, view: DynamicView | Layout, frame: Frame
) -> None:
    frame[place] = apply_view(device, frame[base], view)
