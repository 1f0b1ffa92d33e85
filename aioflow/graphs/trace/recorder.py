"""Runs a function on stand-ins for its arguments, and records its ops instead of issuing them."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, cast

import numpy as np

from aioflow.devices import CPU, Device
from aioflow.devices.interface import Array
from aioflow.graphs import pytree
from aioflow.graphs.ir import Drawn, Kind, Late, Node, Operand, Ref, Slot, whole
from aioflow.graphs.trace import array_calls
from aioflow.runtime import (
    AioflowError,
    EnteredStream,
    Stream,
    capture_callsite,
    entered_stream,
    format_line,
    new_failure,
)
from aioflow.tensor import (
    NEVER_IN_CALLER,
    OPS,
    Buffer,
    Compute,
    LateView,
    Layout,
    Plan,
    Scalar,
    Source,
    Spec,
    Tensor,
    Update,
    View,
    layout,
    tensor_through,
    tracer,
)

_REDUCTIONS = frozenset("all any argmax argmin max mean min prod std sum var".split())  # noqa: SIM905
_CALL_COST = 500  # this and the next in nanoseconds
_UNPLANNED_PACE = 3  # for each element of a step or a random op


class TraceError(AioflowError, RuntimeError):
    """A graph's function did something that cannot be replayed, such as reading a value."""


@dataclasses.dataclass(slots=True)
class Recording:
    nodes: list[Node]
    arguments: list[Slot]
    actions: list[Callable[[], object]]  # for the caller, at the start of each call
    results: list[Ref]
    writable: list[bool]
    tree: pytree.Tree
    slots: dict[Buffer, Slot]  # of every stand-in and captured tensor


def record(name: str, function: Callable[..., Any], specs: Sequence[Spec]) -> Recording:
    """Trace `function`, which takes one tensor for each of `specs`."""
    trace = _Trace(name)
    arguments = [Slot(spec, external=True) for spec in specs]
    leaves: list[Tensor] = []
    # As a stream it keeps ops from running in the caller, and `submit` asks it for its queue.
    entered = entered_stream.set(EnteredStream(cast(Stream, trace), None))
    tracing = tracer.set(trace)
    try:
        tree = pytree.flatten(function(*map(trace.stand_in, arguments)), leaves)
        # A copy, so that no result shares memory with an argument or with another call's.
        leaves = [each.__copy__() if trace.ref_of(each).slot.external else each for each in leaves]
        results = [trace.ref_of(each) for each in leaves]
    finally:
        tracer.reset(tracing)
        entered_stream.reset(entered)
        trace.ended = True
    writable = [each._view is None or each._view.writable for each in leaves]
    return Recording(trace.nodes, arguments, trace.actions, results, writable, tree, trace.slots)


def call_with(
    name: str, function: Any, tree: pytree.Tree, has_keywords: bool, *stand_ins: Tensor
) -> Any:
    """Call `function` on new containers like the caller's, which it must leave as they are."""
    given = pytree.rebuild(tree, iter(stand_ins))
    args, keywords = given if has_keywords else (given, {})
    before = [(key, pytree.contents(each)) for key, each in (*enumerate(args), *keywords.items())]
    result = function(*args, **keywords)
    for key, contents in before:
        if (path := pytree.first_change(contents)) is not None:
            label, where = _parameter(function, key)
            raise TraceError(
                f"graph {name!r}{where} changes {label}{path}, in an argument, which a replay "
                "would not do. Return the new value, or update a tensor in place, as in "
                "`tensor[...] = value`"
            )
    return result


def _parameter(function: Any, key: int | str) -> tuple[str, str]:
    """The name of an argument, and where the function is defined."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    where = "" if code is None else f" at {code.co_filename}:{code.co_firstlineno}"
    if isinstance(key, str):
        return key, where
    names = code.co_varnames[inspect.ismethod(function) : code.co_argcount] if code else ()
    return names[key] if key < len(names) else f"args[{key}]", where


class _Trace:
    """Implements `tensor.tracing.Tracer`. Used by one thread."""

    device = None  # as a stream, it is on none

    def __init__(self, name: str) -> None:
        self.name = name
        self.nodes: list[Node] = []
        self.actions: list[Callable[[], object]] = []
        self.ended = False
        self.slots: dict[Buffer, Slot] = {}
        self._errors = np.geterr()
        # Stand-ins are spoilt, so whatever is done with one outside the trace fails with this.
        self._escaped = new_failure(
            None,
            TraceError(
                f"this tensor stood for a value while graph {name!r} was traced, and has none. "
                "Return it from the function, or make it outside and update it in place "
                "(`state[...] = value`)"
            ),
        )

    def stand_in(self, slot: Slot) -> Tensor:
        buffer = Buffer(slot.spec)
        buffer.failure = self._escaped
        self.slots[buffer] = slot
        return Tensor(buffer, None, slot.spec, None)

    def ref_of(self, tensor: Tensor) -> Ref:
        spec = tensor._latest_spec()
        slot = self.slots.get(tensor._buffer) or self._capture(tensor)
        view = _view_of(tensor._view)
        shape = slot.spec.shape
        if slot.captured is None and shape is not None and view == layout.contiguous(shape):
            view = None
        return Ref(slot, view, spec.shape, spec.dtype)

    def refuse(self, what: str) -> NoReturn:
        where = format_line(capture_callsite())
        raise TraceError(
            f"graph {self.name!r} cannot {what} at {where}: while it is traced, tensors have no "
            "values. Do that outside the graph, or choose between values with af.where"
        )

    def apply(self, plan: Plan, values: Sequence[Any], params: dict[str, Any]) -> Tensor:
        op, spec = plan.op, plan.spec
        operands, device = self._operands(values), spec.device
        known = all(type(each) is not Ref or each.known for each in operands)
        function: Callable[..., Any]
        if array_calls.takes_few_rows(op, operands, params, spec):
            kind, function = Kind.FILL, array_calls.take_rows
        elif spec.nbytes < 0 or not op.fills:
            kind, function = Kind.MAKE, partial(array_calls.produce, op, spec, params)
        else:
            kind, function = Kind.FILL, partial(op.compute, device, **params)
            if known and (op.elementwise or op is OPS["full"]):
                kind = Kind.MAP
            elif known and op.name in _REDUCTIONS and len(operands) == 1:
                kind = Kind.REDUCE
        node, tensors = self._add(kind, op.name, device, function, [spec], [], operands)
        node.op, node.params, node.cost = op, params, _CALL_COST + plan.cost
        node.identity = op, device, pytree.flatten(params, [])
        return tensors[0]

    def write(self, plan: Plan, values: Sequence[Any], params: dict[str, Any]) -> None:
        *values, target = values
        update = plan.op
        assert isinstance(update, Update)
        name, write, whole = update.name, update.compute, update.whole
        ref, operands = self.ref_of(target), self._operands(values)
        function = partial(write, target.device, **params)
        node, _ = self._add(Kind.FILL, name, target.device, function, [], [ref], operands)
        node.cost = _CALL_COST + plan.cost
        node.overwrites = whole and ref.known and ref.size == ref.slot.spec.size
        op = OPS["copy"] if write is OPS["copy"].compute else OPS.get(name)
        overlaps = any(each.slot is ref.slot and each != ref for each in node.refs)
        known = ref.known and all(each.known for each in node.refs)
        if op is not None and op.compute is write and op.elementwise and known and not overlaps:
            node.kind, node.op = Kind.MAP, op

    def step(
        self,
        name: str,
        compute: Compute,
        device: Device,
        values: Sequence[Any],
        updated: int,
        results: Sequence[Spec],
    ) -> list[Tensor]:
        operands = self._operands(values)
        updates = cast(list[Ref], operands[:updated])
        function = partial(array_calls.step, compute, device, len(results), updated)
        reads = operands[updated:]
        return self._add(Kind.FILL, name, device, function, results, updates, reads)[1]

    def custom(self, name: str, call: Callable[[], Any], spec: Spec) -> Tensor:
        leaves: list[Tensor] = []
        tree = pytree.flatten(call, leaves)
        function = partial(array_calls.custom, name, tree, spec)
        operands: list[Operand] = [self.ref_of(each) for each in leaves]
        node, tensors = self._add(Kind.USER, name, spec.device, function, [spec], [], operands)
        node.identity = tree, spec
        return tensors[0]

    def draw(
        self, name: str, fill: Callable[[Array, Any], object], key: Callable[[], Any], spec: Spec
    ) -> Tensor:
        self.actions.append(key)
        return self._add(Kind.FILL, name, CPU, fill, [spec], [], [Drawn(len(self.actions) - 1)])[1][
            0
        ]

    def each_call(self, action: Callable[[], object]) -> None:
        self.actions.append(action)

    def call_out(
        self,
        name: str,
        function: Callable[..., Sequence[Tensor]],
        reads: Sequence[Tensor],
        updates: Sequence[Tensor],
        results: Sequence[Spec],
    ) -> list[Tensor]:
        operands: list[Operand] = [self.ref_of(each) for each in reads]
        changed = [self.ref_of(each) for each in updates]
        return self._add(Kind.CALL_OUT, name, CPU, function, results, changed, operands)[1]

    def constant(self, make: Callable[[], Tensor]) -> Tensor:
        tracing, entered = tracer.set(None), entered_stream.set(None)
        try:
            tensor = array_calls.outside_scopes(make)
        finally:
            entered_stream.reset(entered)
            tracer.reset(tracing)
        return tensor.__copy__()  # the function may write to it; if not, the copy is dropped

    @property
    def _queue(self) -> NoReturn:
        self.refuse("call af.submit (make the function an @af.op)")

    def _capture(self, tensor: Tensor) -> Slot:
        buffer = tensor._buffer
        if buffer.failure is not None and buffer.array is None and buffer.writer is None:
            error = buffer.failure.error
            if isinstance(error, TraceError):
                raise TraceError(*error.args)
        base = tensor_through(tensor, None, buffer.spec)
        slot = self.slots[buffer] = Slot(base._latest_spec(), external=True, captured=base)
        return slot

    def _operands(self, values: Sequence[Any]) -> list[Operand]:
        return [self.ref_of(each) if type(each) is Tensor else Scalar(each) for each in values]

    def _add(
        self,
        kind: Kind,
        name: str,
        device: Device,
        function: Callable[..., Any],
        results: Sequence[Spec],
        updates: list[Ref],
        operands: list[Operand],
    ) -> tuple[Node, list[Tensor]]:
        if self.ended:
            raise TraceError(
                f"{name} was called by a task or callback that graph {self.name!r} started while "
                "it was traced; start it outside the graph"
            )
        slots = [Slot(spec) for spec in results]
        targets = [*map(whole, slots), *updates]
        where = capture_callsite()
        refs = [each for each in (*targets, *operands) if type(each) is Ref]
        cost = NEVER_IN_CALLER
        if device is CPU and kind is Kind.FILL and all(each.known for each in refs):
            cost = _CALL_COST + _UNPLANNED_PACE * sum(each.size for each in refs)
        node = Node(kind, name, device, function, targets, operands, len(slots), where, cost)
        if (errors := np.geterr()) != self._errors:
            node.errors = dict(errors.items() - self._errors.items())
        self.nodes.append(node)
        return node, [self.stand_in(slot) for slot in slots]


def _view_of(source: Source | None) -> Late | Layout | None:
    if type(source) is View:
        return source.layout
    return Late(_view_of(source.parent), source.take) if type(source) is LateView else None
