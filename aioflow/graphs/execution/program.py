"""A function compiled for one signature. Calling it runs or issues each of its tasks."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, Final

from aioflow._platform import uninterrupted
from aioflow.graphs import backends, blame, pytree
from aioflow.graphs.execution import tiering
from aioflow.graphs.execution.replay import Replay, Run
from aioflow.graphs.execution.resources import Resources
from aioflow.graphs.ir import Late, Node, Ref, Slot, slots_of
from aioflow.graphs.passes import fusion, partition, simplify
from aioflow.graphs.trace.recorder import Recording
from aioflow.runtime import issue, prepare, run_in_caller
from aioflow.tensor import (
    Buffer,
    LateView,
    Source,
    Spec,
    Tensor,
    View,
    layout,
    spec_of,
    tensor_on,
    tensor_through,
    view_of,
)

_may_run_natively: Final[Any] = tiering.may_run_native


class Program:
    """A call has one tensor for each slot that tasks share, its ports."""

    def __init__(self, name: str, recording: Recording, resources: Resources) -> None:
        self.name = name
        self.traced = len(recording.nodes)
        nodes = simplify.without_dead(recording.nodes, recording.results)
        self.dead = self.traced - len(nodes)
        nodes, results = simplify.without_repeats(nodes, recording.results)
        self.repeated = self.traced - self.dead - len(nodes)
        backend_of = functools.cache(backends.new_backend)
        self.tasks = partition.cut(fusion.fuse(nodes, backend_of), backend_of)
        self.until_native = tiering.Countdown(self.tasks, resources)
        self.results = results
        self.last_used = 0
        self.guard: Any = None  # a `guards.Guard`
        self.variants: list[Program] = []  # of the same signature, for other values of a flag
        users = Counter(slot for task in self.tasks for slot in slots_of(task.nodes))
        shared = dict.fromkeys([*recording.arguments, *[each.slot for each in results]])
        shared |= {slot: None for slot, count in users.items() if count > 1 or slot.external}
        shared |= slots_of(task.nodes[0] for task in self.tasks if task.calls_out)
        self.ports = list(shared)
        self._port_of = {slot: at for at, slot in enumerate(shared)}
        self.arguments = recording.arguments
        self._captured = [slot.captured for slot in self.ports[len(self.arguments) :]]
        self._actions = recording.actions
        self._tree: Any = recording.tree
        self._flat = pytree.is_tuple_of_leaves(self._tree)
        self._writable = recording.writable
        self._result_ports = [self._port_of[each.slot] for each in results]
        self._whole_results = all(each.view is None for each in results)
        self.replays = {
            task: Replay(task, shared.keys(), resources.workspaces, backend_of(task.device))
            for task in self.tasks
            if not task.calls_out
        }
        self._issuers = [
            None
            if task.calls_out
            else _Issuer(name, task.branch, self.replays[task], self._port_of)
            for task in self.tasks
        ]
        self._warm = False  # whether the count to native code has run out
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

    def accepts(self, arguments: tuple[Tensor, ...]) -> bool:
        """False if it would write to memory that it also knows by another name."""
        captured = self._captured_buffers
        for each in arguments:
            if captured.get(each._buffer):
                return False
        for at in self.updated:
            updated = arguments[at]
            if updated._view is not None and not updated._view.writable:
                raise ValueError(f"{self.name}: it updates an argument that is read-only")
            sharers = [each for each in arguments if each._buffer is updated._buffer]
            if updated._buffer in captured or (len(sharers) > 1 and not _apart(sharers)):
                return False
        return True

    def call(self, arguments: tuple[Tensor, ...], resources: Resources) -> Any:
        keys = [action() for action in self._actions]
        tensors: list[Any] = [each if each._view is None else _packed(each) for each in arguments]
        tensors.extend(self._captured)
        compiled: bool = _may_run_natively() if self._warm else self.until_native.count_call()
        self._warm = self._warm or compiled
        for at, issuer in enumerate(self._issuers):
            if issuer is None:
                self._call_out(self.tasks[at].regions[0].nodes[0], tensors)
            else:
                issuer.run(tensors, keys, compiled, resources)
        for at in self.updated:
            if tensors[at] is not arguments[at]:
                arguments[at][...] = tensors[at]
        if self._whole_results:
            results = [tensors[port] for port in self._result_ports]
        else:
            results = [
                self._tensor(x, tensors, self._writable[at]) for at, x in enumerate(self.results)
            ]
        if self._tree is None:
            return results[0]
        return tuple(results) if self._flat else pytree.rebuild(self._tree, iter(results))

    def _call_out(self, node: Node, tensors: list[Any]) -> None:
        given = [*node.refs, *node.targets[node.made :]]
        try:
            results = node.function(*[self._tensor(ref, tensors, True) for ref in given])
        except Exception as error:
            blame.note(node, error)
            raise
        for ref, result in zip(node.targets[: node.made], results or (), strict=True):
            tensors[self._port_of[ref.slot]] = result if result._view is None else _packed(result)

    def _tensor(self, ref: Ref, tensors: list[Any], writable: bool) -> Tensor:
        base: Tensor = tensors[self._port_of[ref.slot]]
        if ref.view is None:
            return base
        view = _source(base, ref.view, writable)
        assert isinstance(view, (View, LateView))
        return tensor_through(base, view, spec_of(ref.shape, ref.dtype, base._spec.device))


class _Issuer:
    """Starts one task. What is the same for every call is laid out once."""

    def __init__(self, name: str, branch: int, replay: Replay, port_of: dict[Slot, int]) -> None:
        slots = replay.lowered.ports
        self.name, self.branch, self.replay = name, branch, replay
        self._ports = [port_of[slot] for slot in slots]
        self._made: list[tuple[int, Spec]] = [
            (self._ports[at], slots[at].spec) for at in replay.made
        ]

    def run(self, tensors: list[Any], keys: list[Any], native: bool, resources: Resources) -> None:
        replay = self.replay
        for port, spec in self._made:
            tensors[port] = tensor_on(Buffer(spec, None))
        sources: list[Source] = []
        buffers: list[Buffer] = []
        for port in self._ports:
            tensor: Tensor = tensors[port]
            buffers.append(tensor._buffer)
            sources.append(tensor._view or tensor._buffer)
        for at in replay.lent:
            buffers[at].shared = True
        run = Run(replay, sources, buffers, keys, native)
        compiles = native and replay.compiled is None  # which takes a tenth of a second
        if compiles or not run_in_caller(replay.cost, _run_here, self, run, resources):
            self.issue(run, resources)

    def issue(self, run: Run, resources: Resources) -> None:
        replay = self.replay
        reads = tuple([run.buffers[at] for at in replay.read])
        writes = tuple([run.buffers[at] for at in replay.written])
        queue = resources.queue(replay.device, self.branch)
        issue(prepare(replay.kind, self.name, run, (), reads, writes, queue))


def _run_here(issuer: _Issuer, run: Run, resources: Resources) -> bool:
    """False if something that it touches is not ready."""
    replay = run.replay
    for buffer in run.buffers:
        if buffer.writer is not None or buffer.failure is not None:
            return False
    for at in replay.written:
        if run.buffers[at].readers:
            return False
    lowered: Any = replay.compiled if run.native else replay.lowered
    if replay.updates and lowered.interruptible:  # Ctrl-C must not leave half of the updates done
        uninterrupted(_attempt, issuer, run, resources)
    else:
        _attempt(issuer, run, resources)
    return True


def _attempt(issuer: _Issuer, run: Run, resources: Resources) -> None:
    try:
        run.attempt()
    except Exception:  # it got no memory, and has changed nothing
        issuer.issue(run, resources)
    if run.error is not None:  # an instruction does the rest, and delivers the failure
        issuer.issue(run, resources)


def _source(base: Tensor, view: Any, writable: bool) -> Source:
    if view is None:
        return base._view or base._buffer
    if isinstance(view, Late):
        return LateView(_source(base, view.parent, writable), view.take, writable=writable)
    start = base._view.layout.offset if type(base._view) is View else 0
    return view_of(base._buffer, view._replace(offset=view.offset + start), writable)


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
