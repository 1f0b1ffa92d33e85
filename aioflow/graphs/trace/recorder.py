"""Runs a function on placeholder tensors, and logs its ops instead of issuing them.

The caller's thread waits for this, so it does the least that it can. `ir_builder` does the rest.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import numpy as np

from aioflow.devices import CPU, Device
from aioflow.devices.interface import Array
from aioflow.graphs.ir import Node, Ref, Slot
from aioflow.graphs.trace.ir_builder import REDUCTIONS, Entry, IrBuilder
from aioflow.runtime import (
    AioflowError,
    EnteredStream,
    Stream,
    TreeDef,
    capture_callsite,
    entered_scope,
    entered_stream,
    format_line,
    new_failure,
    tree_flatten,
)
from aioflow.tensor import Buffer, Compute, Plan, Spec, Tensor, tensor_through, tracer


class TraceError(AioflowError, RuntimeError):
    """A graph's function did something that cannot be replayed, such as reading a value."""


@dataclasses.dataclass(slots=True)
class Recording:
    """A function's ops, and all that a call must know about them before they are compiled."""

    arguments: list[Slot]
    log: list[Entry] = dataclasses.field(default_factory=list)
    # Of every placeholder and captured tensor.
    slots: dict[Buffer, Slot] = dataclasses.field(default_factory=dict)
    # The arguments and captured tensors that ops use, in order of first use, and those they update.
    used: dict[Slot, None] = dataclasses.field(default_factory=dict)
    updated: set[Slot] = dataclasses.field(default_factory=set)
    # What the caller does at the start of each call, such as drawing random keys.
    actions: list[Callable[[], object]] = dataclasses.field(default_factory=list)
    devices: set[Device] = dataclasses.field(default_factory=set)
    has_call_outs: bool = False
    has_custom_ops: bool = False
    # For each op that native code might speed up, how many elements it processes.
    cpu_op_sizes: list[int] = dataclasses.field(default_factory=list)
    results: list[Ref] = dataclasses.field(default_factory=list)
    writable_results: list[bool] = dataclasses.field(default_factory=list)
    result_tree: TreeDef = None

    def build_nodes(self) -> list[Node]:
        return IrBuilder(self.slots).build(self.log)


def record(name: str, function: Callable[..., Any], specs: Sequence[Spec]) -> Recording:
    """Trace `function`, which takes one tensor for each of `specs`."""
    recording = Recording([Slot(spec, external=True) for spec in specs])
    recorder = _Recorder(name, recording)
    leaves: list[Tensor] = []
    # Entered as a stream, the recorder keeps ops from running in the caller and refuses `submit`.
    entered = entered_stream.set(EnteredStream(cast(Stream, recorder), None))
    tracing = tracer.set(recorder)
    try:
        returned = function(*map(recorder.placeholder, recording.arguments))
        recording.result_tree = tree_flatten(returned, leaves, (Tensor,))
        # A copy, so that no result shares memory with an argument or with another call's result.
        leaves = [x.__copy__() if recorder.slot_of(x).external else x for x in leaves]
    finally:
        tracer.reset(tracing)
        entered_stream.reset(entered)
        recorder.ended = True
    recording.results = list(map(IrBuilder(recording.slots).ref_of, leaves))
    recording.writable_results = [x._view is None or x._view.writable for x in leaves]
    return recording


class _Recorder:
    """Implements `tensor.Tracer`. Used by one thread."""

    device = None  # it stands in for a stream, and every stream has this attribute

    def __init__(self, name: str, recording: Recording) -> None:
        self.name = name
        self.ended = False
        self._recording = recording
        self._errstate = np.geterr()
        # Placeholders are marked as failed, so any use of one outside the trace raises this.
        self._escaped = new_failure(
            None,
            TraceError(
                f"this tensor stood for a value while graph {name!r} was traced, and has none. "
                "Return it from the function, or make it outside and update it in place "
                "(`state[...] = value`). If a cache such as `functools.cache` kept it, call the "
                "cached function once before the graph, or drop the cache"
            ),
        )

    def placeholder(self, slot: Slot) -> Tensor:
        buffer = Buffer(slot.spec)
        buffer.failure = self._escaped
        self._recording.slots[buffer] = slot
        return Tensor(buffer, None, slot.spec, None)

    def slot_of(self, tensor: Tensor) -> Slot:
        return self._recording.slots.get(tensor._buffer) or self._capture(tensor)

    def refuse(self, what: str) -> NoReturn:
        where = format_line(capture_callsite())
        raise TraceError(
            f"graph {self.name!r} cannot {what} at {where}: while it is traced, tensors have no "
            "values. Do that outside the graph, or choose between values with af.where"
        )

    def apply(self, plan: Plan, values: Sequence[Any], params: dict[str, Any]) -> Tensor:
        name, spec = plan.op.name, plan.spec
        made = self._log(IrBuilder.apply, (plan, params), name, spec.device, values, (), (spec,))
        if spec.device is CPU and name != "matmul":
            processed = values[0]._spec if name in REDUCTIONS else spec
            self._recording.cpu_op_sizes.append(max(processed.size, 0))
        return made[0]

    def write(self, plan: Plan, values: Sequence[Any], params: dict[str, Any]) -> None:
        *values, target = values
        name, spec = plan.op.name, target._spec
        self._log(IrBuilder.write, (plan, params), name, spec.device, values, (target,), ())
        if spec.device is CPU and IrBuilder.elementwise_op(plan) is not None:
            self._recording.cpu_op_sizes.append(max(spec.size, 0))

    def step(
        self,
        name: str,
        compute: Compute,
        device: Device,
        values: Sequence[Any],
        updated: int,
        results: Sequence[Spec],
    ) -> list[Tensor]:
        reads, updates = values[updated:], values[:updated]
        return self._log(IrBuilder.step, (compute,), name, device, reads, updates, results)

    def custom(self, name: str, call: Callable[[], Any], spec: Spec) -> Tensor:
        leaves: list[Tensor] = []
        tree = tree_flatten(call, leaves, (Tensor,))
        self._recording.has_custom_ops = True
        return self._log(IrBuilder.custom, (tree,), name, spec.device, leaves, (), (spec,))[0]

    def draw(
        self, name: str, fill: Callable[[Array, Any], object], key: Callable[[], Any], spec: Spec
    ) -> Tensor:
        position = len(self._recording.actions)
        self._recording.actions.append(key)
        return self._log(IrBuilder.draw, (fill, position), name, CPU, (), (), (spec,))[0]

    def each_call(self, action: Callable[[], object]) -> None:
        self._recording.actions.append(action)

    def call_out(
        self,
        name: str,
        function: Callable[..., Sequence[Tensor]],
        reads: Sequence[Tensor],
        updates: Sequence[Tensor],
        results: Sequence[Spec],
    ) -> list[Tensor]:
        self._recording.has_call_outs = True
        return self._log(IrBuilder.call_out, (function,), name, CPU, reads, updates, results)

    def constant(self, make: Callable[[], Tensor]) -> Tensor:
        tracing, entered = tracer.set(None), entered_stream.set(None)
        scope = entered_scope.set(None)  # later calls need it, so this one's scope can't cancel it
        try:
            tensor = make()
        finally:
            entered_scope.reset(scope)
            entered_stream.reset(entered)
            tracer.reset(tracing)
        return tensor.__copy__()  # the function may write to it; if not, the copy is optimised out

    @property
    def _queue(self) -> NoReturn:
        """`af.submit` asks the current stream for this."""
        self.refuse("call af.submit (make the function an @af.op)")

    def _capture(self, tensor: Tensor) -> Slot:
        buffer = tensor._buffer
        if buffer.failure is not None and buffer.array is None and buffer.writer is None:
            error = buffer.failure.error
            if isinstance(error, TraceError):  # it is a placeholder from another trace
                raise TraceError(*error.args)
        base = tensor_through(tensor, None, buffer.spec)
        slot = Slot(base._latest_spec(), external=True, captured=base)
        self._recording.slots[buffer] = slot
        return slot

    def _log(
        self,
        build: Callable[..., Node],
        details: tuple[Any, ...],
        name: str,
        device: Device,
        reads: Sequence[Any],
        updates: Sequence[Tensor],
        results: Sequence[Spec],
    ) -> list[Tensor]:
        """Log one op, and return placeholders for its results."""
        if self.ended:
            raise TraceError(
                f"{name} was called by a task or callback that graph {self.name!r} started while "
                "it was traced; start it outside the graph"
            )
        recording = self._recording
        for each in (*reads, *updates):
            if type(each) is Tensor and (slot := self.slot_of(each)).external:
                recording.used[slot] = None
        for each in updates:
            if (slot := self.slot_of(each)).external:
                recording.updated.add(slot)
        recording.devices.add(device)
        now = np.geterr()
        errstate = None if now == self._errstate else dict(now.items() - self._errstate.items())
        slots, callsite = tuple(map(Slot, results)), capture_callsite()
        recording.log.append(
            Entry(build, details, name, device, reads, updates, slots, callsite, errstate)
        )
        return list(map(self.placeholder, slots))
