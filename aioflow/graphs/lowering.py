"""Turns a task into a flat list of calls on a frame: a list of arrays and numbers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence, Set
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from aioflow.devices import Device
from aioflow.devices.interface import Array
from aioflow.graphs import backends, blame
from aioflow.graphs.backends import Call
from aioflow.graphs.branches import Task
from aioflow.graphs.memory import Planner
from aioflow.graphs.nodes import Drawn, Kind, Late, Node, Operand, Ref, Slot, slots_of
from aioflow.tensor.layout import Layout
from aioflow.tensor.spec import Spec
from aioflow.tensor.storage import Scalar

Frame = list[Any]
Instruction = tuple[Callable[..., object], Callable[[Frame], Sequence[Any]]]


class Unit(NamedTuple):
    """What fails or is skipped as one: a node, or a fused region."""

    nodes: Sequence[Node]
    call: Call | None  # None for a node that returns its result
    slots: Sequence[Slot]  # those that it needs in memory


class Lowered:
    """The frame starts with the arrays of `ports`, the slots that the task shares with others."""

    def __init__(self, task: Task, shared: Set[Slot]) -> None:
        nodes = task.nodes
        self.device = task.device
        self.ports = [slot for slot in slots_of(nodes) if slot in shared]
        self.calls: list[Instruction] = []
        self.units = _units(task, shared)
        self.starts: list[int] = []  # of each unit's calls, and the end of the last
        self.drawn: list[tuple[int, int]] = []  # places in the frame, and the keys to put there
        self._frame: Frame = [None] * len(self.ports)
        self._bases = {slot: place for place, slot in enumerate(self.ports)}
        self._planned: dict[tuple[Slot, Any], int] = {}
        self._loose_views: dict[Slot, list[int]] = {}
        self._planner = Planner()
        # A user's op may keep its arguments, so they must not be in memory that is used again.
        self._unplanned = {
            ref.slot
            for node in nodes
            if node.kind in (Kind.MAKE, Kind.USER)
            for ref in (*node.targets, *(node.refs if node.kind is Kind.USER else ()))
        }.union(self.ports)
        last_uses = {slot: unit for unit in self.units for slot in unit.slots}
        for unit in self.units:
            self.starts.append(len(self.calls))
            spent = [slot for slot in unit.slots if last_uses[slot] is unit and slot not in shared]
            self._add(unit, spent)
        self.starts.append(len(self.calls))
        self.nbytes = self._planner.nbytes

    def new_frame(self, block: Array) -> Frame:
        """A frame with its temporaries in `block`, of which each call takes a copy."""
        frame, arrays = self._frame.copy(), {}
        for slot, offset in self._planner.offsets.items():
            spec = slot.spec
            arrays[slot] = block[offset : offset + spec.nbytes].view(spec.dtype).reshape(spec.shape)
        for (slot, view), place in self._planned.items():
            frame[place] = viewed(self.device, arrays[slot], view)
        return frame

    def _add(self, unit: Unit, spent: list[Slot]) -> None:
        node = unit.nodes[0]
        made = {ref.slot for each in unit.nodes for ref in each.targets[: each.made]}
        for slot in unit.slots:
            if slot not in made:
                continue
            if slot in self._unplanned:
                if unit.call is not None:
                    self._on_frame(_allocate, self._base(slot), slot.spec)
            else:
                over = self._to_write_over(unit, spent)
                self._planner.place(slot, over)
                if over is not None:
                    spent.remove(over)
        if unit.call is None:
            function = blame.guarded(node, node.function)
            pick = _picker([self._place(each) for each in node.operands])
            self._on_frame(_assign, self._base(node.targets[0].slot), function, pick)
        else:
            function, arguments = unit.call
            function = blame.guarded(node, function) if len(unit.nodes) == 1 else function
            self.calls.append((function, _picker([self._place(each) for each in arguments])))
        for slot in spent:
            if slot in self._unplanned:
                self._on_frame(_forget, [self._base(slot), *self._loose_views.get(slot, ())])
            else:
                self._planner.release(slot)

    def _to_write_over(self, unit: Unit, spent: list[Slot]) -> Slot | None:
        """An operand of a lone elementwise op that is not needed again: it is in the cache."""
        node = unit.nodes[0]
        if len(unit.nodes) == 1 and node.kind is Kind.MAP:
            for ref in node.refs:
                if (
                    ref[1:] == node.targets[0][1:]
                    and ref.slot in spent
                    and ref.slot not in self._unplanned
                    and all(other == ref for other in node.refs if other.slot is ref.slot)
                ):
                    return ref.slot
        return None

    def _place(self, operand: Operand) -> int:
        if type(operand) is Scalar:
            return self._new_place(operand.array)
        if type(operand) is Drawn:
            self.drawn.append((self._new_place(), operand.position))
            return self.drawn[-1][0]
        assert type(operand) is Ref
        slot, view = operand.slot, operand.view
        if slot not in self._unplanned:
            if (slot, view) not in self._planned:
                self._planned[slot, view] = self._new_place()
            return self._planned[slot, view]
        if view is None:
            return self._base(slot)
        place = self._new_place()
        self._loose_views.setdefault(slot, []).append(place)
        self._on_frame(_take_view, place, self._base(slot), self.device, view)
        return place

    def _base(self, slot: Slot) -> int:
        if slot not in self._bases:
            self._bases[slot] = self._new_place()
        return self._bases[slot]

    def _new_place(self, value: Any = None) -> int:
        self._frame.append(value)
        return len(self._frame) - 1

    def _on_frame(self, function: Callable[..., None], *settled: Any) -> None:
        self.calls.append((partial(function, *settled), _whole_frame))


def viewed(device: Device, array: Array, view: Late | Layout | None) -> Array:
    if isinstance(view, Late):
        return view.take(viewed(device, array, view.parent))
    return array if view is None else device._view(array, *view)


def _units(task: Task, shared: Set[Slot]) -> list[Unit]:
    backend = backends.of(task.device)
    users = Counter(slot for region in task.regions for slot in slots_of(region.nodes))
    units = []
    for region in task.regions:
        nodes, slots = region.nodes, slots_of(region.nodes)
        inner = {slot for slot in slots if users[slot] == 1 and slot not in shared}
        inner -= {ref.slot for node in nodes for ref in (*node.refs, *node.targets) if ref.view}
        if (call := backend.fused(nodes, inner)) is not None:
            stored = {each.slot: None for each in call.arguments if type(each) is Ref}
            units.append(Unit(nodes, call, list(stored)))
            continue
        for node in nodes:
            call = None if node.kind in (Kind.MAKE, Kind.USER) else backend.single(node)
            units.append(Unit([node], call, list(slots_of([node]))))
    return units


def _picker(places: Sequence[int]) -> Callable[[Frame], Sequence[Any]]:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _whole_frame(frame: Frame) -> tuple[Frame]:
    return (frame,)


def _allocate(place: int, spec: Spec, frame: Frame) -> None:
    frame[place] = spec.device._empty(spec.shape, spec.dtype)  # type: ignore[arg-type]


def _assign(place: int, function: Callable[..., Array], pick: Any, frame: Frame) -> None:
    frame[place] = function(*pick(frame))


def _take_view(place: int, base: int, device: Device, view: Late | Layout, frame: Frame) -> None:
    frame[place] = viewed(device, frame[base], view)


def _forget(places: Sequence[int], frame: Frame) -> None:
    for place in places:
        frame[place] = None
