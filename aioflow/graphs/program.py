"""A function compiled for one signature. Calling it issues one instruction for each task."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from aioflow.graphs import backends, blame, branches, native, regions, simplify, trees
from aioflow.graphs.lowering import picker
from aioflow.graphs.nodes import Late, Node, Ref, Slot, slots_of
from aioflow.graphs.replay import Replay
from aioflow.graphs.resources import Resources
from aioflow.graphs.tracing import Recording
from aioflow.runtime.instruction import build
from aioflow.runtime.issuing import issue
from aioflow.runtime.lane import Lane
from aioflow.runtime.origin import Origin
from aioflow.tensor import layout
from aioflow.tensor.layout import Layout
from aioflow.tensor.spec import spec_of
from aioflow.tensor.storage import LateView, Source, View, new_buffer
from aioflow.tensor.tensor import Tensor


class Program:
    """A call has one tensor for each slot that tasks share, its ports."""

    def __init__(self, name: str, recording: Recording, resources: Resources) -> None:
        self.name = name
        self.traced = len(recording.nodes)
        nodes = simplify.without_dead(recording.nodes, recording.results)
        self.dead = self.traced - len(nodes)
        nodes, results = simplify.without_repeats(nodes, recording.results)
        self.repeated = self.traced - self.dead - len(nodes)
        backend_of = functools.cache(backends.new)
        self.tasks = branches.cut(regions.fuse(nodes, backend_of), backend_of)
        self.until_native = native.Countdown(self.tasks, resources)
        self.results = results
        users = Counter(slot for task in self.tasks for slot in slots_of(task.nodes))
        shared = dict.fromkeys([*recording.arguments, *[each.slot for each in results]])
        shared |= {slot: None for slot, count in users.items() if count > 1 or slot.external}
        shared |= slots_of(task.nodes[0] for task in self.tasks if task.calls_out)
        self.ports = list(shared)
        self._port_of = {slot: at for at, slot in enumerate(shared)}
        self.arguments = recording.arguments
        self._captured = [slot.captured for slot in self.ports[len(self.arguments) :]]
        self._actions = recording.actions
        self._tree, self._writable = recording.tree, recording.writable
        self.replays = {
            task: Replay(task, shared.keys(), resources.workspaces, backend_of(task.device))
            for task in self.tasks
            if not task.calls_out
        }
        self._issuers = {
            task: _Issuer(name, replay, self._port_of) for task, replay in self.replays.items()
        }
        written = {ref.slot for node in nodes for ref in node.targets}
        self.updated = [at for at, slot in enumerate(recording.arguments) if slot in written]
        self._captured_buffers = {
            slot.captured._buffer: slot in written for slot in shared if slot.captured is not None
        }

    def compile(self) -> None:
        """Do now what the first calls, or later ones, would have to wait for."""
        for replay in self.replays.values():
            replay.compile()
        self.until_native.end()

    def accepts(self, arguments: Sequence[Tensor]) -> bool:
        """False if it would write to memory that it also knows by another name."""
        captured = self._captured_buffers
        for each in arguments:
            if captured.get(each._buffer):
                return False
        if self.updated:
            sharers: dict[object, list[Tensor]] = {}
            for each in arguments:
                sharers.setdefault(each._buffer, []).append(each)
            for at in self.updated:
                updated = arguments[at]
                if updated._view is not None and not updated._view.writable:
                    raise ValueError(f"{self.name}: it updates an argument that is read-only")
                others = sharers[updated._buffer]
                if updated._buffer in captured or (len(others) > 1 and not _apart(others)):
                    return False
        return True

    def call(self, arguments: Sequence[Tensor], resources: Resources, where: Origin) -> Any:
        keys = [action() for action in self._actions] if self._actions else ()
        tensors: list[Any] = [each if each._view is None else _packed(each) for each in arguments]
        tensors += self._captured
        compiled = self.until_native.count_call()
        for task in self.tasks:
            issuer = self._issuers.get(task)
            if issuer is None:
                self._call_out(task.regions[0].nodes[0], tensors)
            else:
                lane = resources.lane(issuer.replay.device, task.branch)
                issuer.issue(tensors, keys, compiled, lane, where)
        for at in self.updated:
            if tensors[at] is not arguments[at]:
                arguments[at][...] = tensors[at]
        if self._tree is None:
            return self._tensor(self.results[0], tensors, writable=self._writable[0])
        results = [
            self._tensor(ref, tensors, writable=writable)
            for ref, writable in zip(self.results, self._writable, strict=True)
        ]
        return trees.rebuild(self._tree, iter(results))

    def _call_out(self, node: Node, tensors: list[Any]) -> None:
        given = [*node.refs, *node.targets[node.made :]]
        try:
            results = node.function(*[self._tensor(ref, tensors, writable=True) for ref in given])
        except Exception as error:
            blame.note(node, error)
            raise
        for ref, result in zip(node.targets[: node.made], results or (), strict=True):
            tensors[self._port_of[ref.slot]] = result if result._view is None else _packed(result)

    def _tensor(self, ref: Ref, tensors: list[Any], *, writable: bool) -> Tensor:
        base: Tensor = tensors[self._port_of[ref.slot]]
        if ref.view is None:
            return base
        view = _source(base, ref.view, writable)
        assert isinstance(view, (View, LateView))
        return base._through(view, spec_of(ref.shape, ref.dtype, base.device))


class _Issuer:
    """Issues one task. What is the same for every call, its captured buffers, is laid out once."""

    def __init__(self, name: str, replay: Replay, port_of: dict[Slot, int]) -> None:
        slots = replay.lowered.ports
        self.replay, self._name = replay, name
        self._made = [(port_of[slots[at]], slots[at].spec) for at in replay.made]
        self._buffers: list[Any] = [
            None if slot.captured is None else slot.captured._buffer for slot in slots
        ]
        self._varying = [(at, port_of[x]) for at, x in enumerate(slots) if x.captured is None]
        self._reads, self._writes = picker(replay.read), picker(replay.written)

    def issue(
        self, tensors: list[Any], keys: Sequence[Any], compiled: bool, lane: Lane, where: Origin
    ) -> None:
        for port, spec in self._made:
            tensors[port] = Tensor._on(new_buffer(spec))
        replay, buffers, sources = self.replay, self._buffers.copy(), self._buffers.copy()
        for at, port in self._varying:
            tensor = tensors[port]
            buffers[at], sources[at] = tensor._buffer, tensor._view or tensor._buffer
        for at in replay.lent:
            buffers[at].shared = True
        given = sources, buffers, keys, compiled
        reads, writes = self._reads(buffers), self._writes(buffers)
        issue(build(replay.kind, self._name, replay, given, reads, writes, lane, where))


def _source(base: Tensor, view: Late | Layout | None, writable: bool) -> Source:
    if view is None:
        return base._view or base._buffer
    if isinstance(view, Late):
        return LateView(_source(base, view.parent, writable), view.take, writable=writable)
    start = base._view.layout.offset if type(base._view) is View else 0
    return View(base._buffer, view._replace(offset=view.offset + start), writable=writable)


def _packed(view: Tensor) -> Tensor:
    """Traced layouts count from the start of a contiguous array."""
    return view if _stretch(view) is not None else view.__copy__()


def _stretch(tensor: Tensor) -> tuple[int, int] | None:
    """Where a contiguous view begins and ends in its buffer."""
    if type(tensor._view) is not View:
        return None
    offset, shape, strides = tensor._view.layout
    packed = layout.contiguous(shape).strides
    if any(n != 1 and a != b for n, a, b in zip(shape, strides, packed, strict=True)):
        return None
    return offset, offset + tensor._spec.size


def _apart(views: Sequence[Tensor]) -> bool:
    stretches = sorted(each for each in map(_stretch, views) if each is not None)
    pairs = zip(stretches, stretches[1:], strict=False)  # noqa: RUF007
    return len(stretches) == len(views) and all(left[1] <= right[0] for left, right in pairs)
