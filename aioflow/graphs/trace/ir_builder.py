"""Turns the ops that `recorder` has logged into nodes. It may run on any thread, at any time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from aioflow.devices import CPU, Device
from aioflow.devices.interface import Array
from aioflow.graphs.ir import (
    SMALL_ELEMENTS,
    DynamicView,
    Kind,
    Node,
    Operand,
    RandomKey,
    Ref,
    Slot,
    ref_to,
)
from aioflow.runtime import Callsite, TreeDef, tree_flatten, tree_unflatten
from aioflow.tensor import (
    NEVER_IN_CALLER,
    NUMBERS,
    OPS,
    Buffer,
    Compute,
    LateView,
    Layout,
    Op,
    Plan,
    Scalar,
    Source,
    Spec,
    Tensor,
    Update,
    View,
    kernels,
    layout,
    run_custom_op,
    spec_of,
)

REDUCTIONS = frozenset("all any argmax argmin max mean min prod std sum var".split())  # noqa: SIM905
_CALL_NANOSECONDS = 500
_NANOSECONDS_PER_ELEMENT = 3  # assumed for ops that come with no estimate, such as random ones


class Entry(NamedTuple):
    """One logged op."""

    build: Callable[..., Node]  # a method of `IrBuilder`, which gets this entry and its `details`
    details: tuple[Any, ...]
    name: str
    device: Device
    reads: Sequence[Any]  # tensors and Python numbers
    updates: Sequence[Tensor]
    results: Sequence[Slot]
    callsite: Callsite
    errstate: dict[str, Any] | None


class IrBuilder:
    """Has a method for each kind of op that a `tensor.Tracer` is told about."""

    def __init__(self, slots: Mapping[Buffer, Slot]) -> None:
        self._slots = slots

    def build(self, log: Sequence[Entry]) -> list[Node]:
        return [entry.build(self, entry, *entry.details) for entry in log]

    def ref_of(self, tensor: Tensor) -> Ref:
        slot, view = self._slots[tensor._buffer], _view_of(tensor._view)
        if view is None:
            return ref_to(slot)
        shape = slot.spec.shape
        if slot.captured is None and shape is not None and view == layout.contiguous(shape):
            view = None
        return Ref(slot, view, tensor._spec.shape, tensor._spec.dtype)

    def apply(self, entry: Entry, plan: Plan, params: dict[str, Any]) -> Node:
        op, spec = plan.op, plan.spec
        node = self._node(entry, Kind.FILLS_TARGETS, partial(op.compute, spec.device, **params))
        node.op, node.params, node.cost = op, params, _CALL_NANOSECONDS + plan.cost
        node.cse_key = op, spec.device, tree_flatten(params, [], (Tensor,))
        if _is_small_row_gather(node, spec):
            node.function = _take_rows
        elif spec.nbytes < 0 or not op.fills:
            node.kind, node.function = Kind.RETURNS_RESULT, partial(_compute, op, spec, params)
        elif all(ref.is_static for ref in node.refs):
            if op.elementwise or op is OPS["full"]:
                node.kind = Kind.ELEMENTWISE
            elif op.name in REDUCTIONS and len(node.operands) == 1:
                node.kind = Kind.REDUCE
        return node

    def write(self, entry: Entry, plan: Plan, params: dict[str, Any]) -> Node:
        update = plan.op
        assert isinstance(update, Update)
        function = partial(update.compute, entry.device, **params)
        node = self._node(entry, Kind.FILLS_TARGETS, function)
        (target,) = node.targets
        node.cost = _CALL_NANOSECONDS + plan.cost
        node.overwrites = update.whole and target.is_static and target.size == target.slot.spec.size
        overlaps = any(ref.slot is target.slot and ref != target for ref in node.refs)
        static = all(ref.is_static for ref in (target, *node.refs))
        if static and not overlaps and (op := self.elementwise_op(plan)) is not None:
            node.kind, node.op = Kind.ELEMENTWISE, op
        return node

    @staticmethod
    def elementwise_op(plan: Plan) -> Op | None:
        """The elementwise op that an update applies, if it applies one: `add` for `x += y`."""
        compute = plan.op.compute
        op = OPS["copy"] if compute is OPS["copy"].compute else OPS.get(plan.op.name)
        return op if op is not None and op.compute is compute and op.elementwise else None

    def step(self, entry: Entry, compute: Compute) -> Node:
        counts = len(entry.results), len(entry.updates)
        function = partial(_run_step, compute, entry.device, *counts)
        return _with_estimated_cost(self._node(entry, Kind.FILLS_TARGETS, function))

    def custom(self, entry: Entry, call: TreeDef) -> Node:
        spec = entry.results[0].spec
        node = self._node(entry, Kind.CUSTOM, partial(_run_custom, entry.name, call, spec))
        node.cse_key = call, spec
        return node

    def draw(self, entry: Entry, fill: Callable[[Array, Any], object], position: int) -> Node:
        node = self._node(entry, Kind.FILLS_TARGETS, fill)
        node.set_operands([RandomKey(position)])
        return _with_estimated_cost(node)

    def call_out(self, entry: Entry, function: Callable[..., Sequence[Tensor]]) -> Node:
        return self._node(entry, Kind.CALL_OUT, function)

    def _node(self, entry: Entry, kind: Kind, function: Callable[..., Any]) -> Node:
        operands: list[Operand] = [
            self.ref_of(each) if type(each) is Tensor else Scalar(each) for each in entry.reads
        ]
        return Node(
            kind,
            entry.name,
            entry.device,
            function,
            [*map(ref_to, entry.results), *map(self.ref_of, entry.updates)],
            operands,
            len(entry.results),
            entry.callsite,
            NEVER_IN_CALLER,
            errstate=entry.errstate,
        )


def _view_of(source: Source | None) -> DynamicView | Layout | None:
    if type(source) is View:
        return source.layout
    return DynamicView(_view_of(source.parent), source.take) if type(source) is LateView else None


def _with_estimated_cost(node: Node) -> Node:
    refs = [*node.targets, *node.refs]
    if node.device is CPU and all(ref.is_static for ref in refs):
        node.cost = _CALL_NANOSECONDS + _NANOSECONDS_PER_ELEMENT * sum(ref.size for ref in refs)
    return node


def _is_small_row_gather(node: Node, spec: Spec) -> bool:
    """Whether it is a small `x[rows]`, which `_take_rows` can write into planned memory."""
    if node.op_name != "index" or spec.device is not CPU or not 0 < spec.size <= SMALL_ELEMENTS:
        return False
    x, rows = node.operands[0], node.operands[-1]
    if len(node.params["pattern"]) != 1 or type(x) is not Ref or type(rows) is not Ref:
        return False
    return x.view is None and rows.dtype is not None and rows.dtype.kind == "i"


# The rest are the functions of nodes. They get arrays, in each replay.


def _take_rows(out: Array, x: Array, rows: Array) -> None:
    x.take(rows, 0, out)


def _compute(op: Op, spec: Spec, params: dict[str, Any], *arrays: Any) -> Array:
    """An op that allocates its own result, or whose result's shape is known only now."""
    if spec.nbytes >= 0:
        return kernels.own_result(op, spec.device, arrays, params)
    device = spec.device
    operands = [
        type(x) if type(x) in NUMBERS else spec_of(x.shape, x.dtype, device) for x in arrays
    ]
    return kernels.compute(op.plan(device, operands, params), list(arrays), params, False)


def _run_step(compute: Compute, device: Device, results: int, updates: int, *arrays: Array) -> None:
    written = results + updates
    compute(device, list(arrays[:results]), list(arrays[results:written]), list(arrays[written:]))


def _run_custom(name: str, call: TreeDef, spec: Spec, *arrays: Array) -> Array:
    read_only = [spec.device._lend(each, writable=False) for each in arrays]
    result = Buffer(spec)
    run_custom_op(name, tree_unflatten(call, iter(read_only)), result)
    return result.array
