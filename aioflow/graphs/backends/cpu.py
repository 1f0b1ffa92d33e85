"""The NumPy back end. A small region is one NumPy call for each node, into planned memory. A large
one runs on cache-sized blocks, over all cores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence, Set
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from aioflow.devices.cpu.elementwise import SPLIT_ELEMENTS
from aioflow.devices.cpu.matmul import is_one_call
from aioflow.devices.dtypes import is_half
from aioflow.devices.interface import Array, Shape
from aioflow.graphs.ir import (
    SMALL_ELEMENTS,
    Kind,
    Node,
    Operand,
    Ref,
    Slot,
    iteration_shape,
    matmul_size,
    reduced_axes,
)
from aioflow.graphs.passes import frame_ops
from aioflow.graphs.passes.backend import Call, Frame, Unit
from aioflow.tensor import BLOCK_ELEMENTS, OPS, UFUNCS, Blockwise, Scalar, direct_call

if TYPE_CHECKING:
    from aioflow.graphs.passes.lowering import LoweredTask

_MIN_BLOCKWISE_ELEMENTS = 2 * BLOCK_ELEMENTS
_SPLIT_PRODUCTS = 1 << 23
_COPIES = OPS["astype"], OPS["copy"]
_SILENT = {"divide": "ignore", "over": "ignore", "invalid": "ignore"}
_REDUCING_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "all": np.logical_and,
    "any": np.logical_or,
}


class NumpyBackend:
    def can_fuse(self, earlier: Node, later: Node) -> bool:
        if not _is_readable_by_block(earlier):
            return False
        if later.kind is not Kind.ELEMENTWISE and not (
            _reduces_rows(later) or _is_ufunc_reduction(later)
        ):
            return False
        first, second = iteration_shape(earlier), iteration_shape(later)
        if first == second:
            return True
        # Blocks hold whole rows, so a row's reduction can be broadcast back over the row.
        return (
            len(first) == len(second) > 1
            and first[:-1] == second[:-1]
            and 0 < min(first[-1], second[-1]) <= max(first[-1], second[-1]) <= BLOCK_ELEMENTS
        )

    def split(self, nodes: Sequence[Node]) -> list[list[Node]]:
        return [list(nodes)]

    def estimate_microseconds(self, nodes: Sequence[Node]) -> float:
        total = 0.0
        for node in nodes:
            size = max([0, *[each.size for each in (*node.targets, *node.refs)]])
            if (count := matmul_size(node)) is not None:
                total += 1 + (count / 40_000 if count < _SPLIT_PRODUCTS else 0)
            else:  # a larger op uses all the cores, so nothing can overlap it
                total += 1 + (size / 4000 if size < SPLIT_ELEMENTS else 0)
        return total

    def region_call(self, nodes: Sequence[Node], inner: Set[Slot]) -> Call | None:
        if len(nodes) < 2 or not is_blockwise(nodes):
            return None
        shape = max(map(iteration_shape, nodes), key=math.prod)
        whole_rows = any(iteration_shape(each) != shape or _reduces_rows(each) for each in nodes)
        itemsize = max(each.targets[0].dtype.itemsize for each in nodes)  # type: ignore[union-attr]
        region = _BlockwiseRegion(Blockwise(shape, itemsize, whole_rows=whole_rows))
        region.add(
            nodes,
            inner - {each.targets[0].slot for each in nodes if not _is_readable_by_block(each)},
        )
        return Call(region.program.run, region.arguments)

    def node_call(self, node: Node) -> Call:
        out = node.targets[0] if node.targets else None
        is_matmul = matmul_size(node) is not None
        if out is not None and is_matmul and is_one_call(node.refs[0], node.refs[1], out):
            return Call(np.matmul, [*node.operands, out])
        if (
            node.kind in (Kind.ELEMENTWISE, Kind.REDUCE)
            and math.prod(iteration_shape(node)) < SPLIT_ELEMENTS
        ):
            function, operands = _numpy_call(node)
            if node.op_name in ("maximum", "minimum") and node.targets[0].size <= SMALL_ELEMENTS:
                operands = [_as_full_array(each, node.targets[0]) for each in operands]
            return Call(function, [*operands, *node.targets])
        return Call(node.function, [*node.targets, *node.operands])

    def can_batch(self, unit: Unit) -> bool:
        """Entering an `errstate` takes longer than a small op, so consecutive ops share one."""
        node = unit.nodes[0]
        if len(unit.nodes) > 1 or node.errstate != _SILENT or node.op_name not in UFUNCS:
            return False
        # Only ops that cannot raise: an error would fail the whole batch.
        return node.kind is Kind.ELEMENTWISE and all(each.dtype.kind == "f" for each in node.refs)  # type: ignore[union-attr]

    def batched_call(self, units: range, lowered: LoweredTask) -> Callable[[Frame], None] | None:
        calls = lowered.kernel_calls_of(units)

        @np.errstate(all="ignore")
        def run(frame: Frame) -> None:
            for function, get_arguments in calls:
                function(*get_arguments(frame))

        return run

    def precompile(self, lowered: LoweredTask) -> None:
        """NumPy has nothing to compile."""


def is_blockwise(nodes: Sequence[Node]) -> bool:
    return any(math.prod(iteration_shape(each)) >= _MIN_BLOCKWISE_ELEMENTS for each in nodes)


class _BlockwiseRegion:
    """Builds the program of a large region."""

    def __init__(self, program: Blockwise) -> None:
        self.program = program
        self.arguments: list[Ref] = []
        self._places: dict[Ref, int] = {}

    def add(self, nodes: Sequence[Node], inner: Set[Slot]) -> None:
        program = self.program
        last_uses = {ref.slot: node for node in nodes for ref in (*node.refs, *node.targets)}
        for node in nodes:
            (function, operands), (out,) = _numpy_call(node), node.targets
            inputs = [self._place(each) for each in operands]
            dying = {ref for ref in node.refs if ref.slot in inner and last_uses[ref.slot] is node}
            for ref in dying - {out}:
                program.release(self._places[ref])
            if out.slot in inner and out not in self._places:
                assert out.shape is not None and out.dtype is not None
                self._places[out] = program.scratch(out.shape, out.dtype)
            if node.kind is Kind.REDUCE and program.cuts(axes := reduced_axes(node)):
                function = partial(_reduce, _REDUCING_UFUNCS[node.op_name].reduce, axes)
            elif node.kind is Kind.REDUCE:
                function = _reduction(node, keepdims=True)
            places = [*inputs, self._result(node)]
            program.call(node.with_errstate(function), places, node.annotate)

    def _result(self, node: Node) -> int:
        (out,) = node.targets
        if node.kind is Kind.ELEMENTWISE:
            return self._place(out)
        axes = reduced_axes(node)
        kept = tuple(1 if axis in axes else n for axis, n in enumerate(iteration_shape(node)))
        if not self.program.cuts(axes):
            return self._place(out, kept)
        count = node.refs[0].size // out.size if node.op_name == "mean" else 1
        finish = partial(_combine_blocks, _REDUCING_UFUNCS[node.op_name].reduce, axes, count)
        self._places[out] = self.program.partials(kept, axes, finish, out.dtype)
        self.arguments.append(out)
        return self._places[out]

    def _place(self, operand: Any, shape: Shape | None = None) -> int:
        if type(operand) is Scalar:
            return self.program.constant(operand.array)
        if operand not in self._places:
            self._places[operand] = self.program.array(shape or operand.shape)
            self.arguments.append(operand)
        return self._places[operand]


def _is_readable_by_block(node: Node) -> bool:
    """Whether the rest of its region can read its result a block at a time."""
    return node.kind is Kind.ELEMENTWISE or (_reduces_rows(node) and node.params["keepdims"])


def _numpy_call(node: Node) -> tuple[Callable[..., object], Sequence[Operand]]:
    """A function of the operands and then the result, for a size that needs no splitting."""
    assert node.op is not None
    if node.kind is Kind.REDUCE:
        return _reduction(node, keepdims=node.params["keepdims"]), node.operands
    if node.op in _COPIES and node.refs:
        return frame_ops.copy, node.operands
    return direct_call(node.op, node.params), _with_typed_numbers(node)


def _with_typed_numbers(node: Node) -> Sequence[Operand]:
    """NumPy takes 0.4 µs to convert a Python number, on every call."""
    dtypes = {each.dtype for each in node.refs}
    if node.op_name not in UFUNCS or len(dtypes) != 1:
        return node.operands
    (dtype,) = dtypes
    if dtype is None or dtype.char not in "fd":
        return node.operands

    def typed(each: Any) -> Operand:
        real = type(each) is Scalar and type(each.array) in (int, float)
        safe = real and (each.array == 0 or 1e-30 < abs(each.array) < 1e15)
        return Scalar(np.array(each.array, dtype)) if safe else each

    return node.operands if "logical" in node.op_name else [typed(each) for each in node.operands]


def _as_full_array(operand: Operand, out: Ref) -> Operand:
    """NumPy compares with a whole array four times as fast as with one number."""
    if type(operand) is not Scalar or not isinstance(operand.array, np.ndarray):
        return operand
    spread: Array = np.full(out.shape or (), operand.array)
    return Scalar(spread)


def _reduction(node: Node, *, keepdims: bool) -> Callable[[Array, Array], object]:
    axes, op = reduced_axes(node), node.op
    assert op is not None
    if _is_ufunc_reduction(node) and node.refs[0].size:
        reduce: Callable[..., Array] = _REDUCING_UFUNCS[node.op_name].reduce
        if node.op_name != "mean":
            return lambda x, out: reduce(x, axes, out.dtype, out, keepdims)
        count = node.refs[0].size // node.targets[0].size
        return lambda x, out: np.divide(reduce(x, axes, None, out, keepdims), count, out)
    params = node.params | {"keepdims": keepdims}
    return lambda x, out: op.compute(node.device, out, x, **params)


def _reduce(reduce: Callable[..., Array], axes: Shape, x: Array, out: Array) -> None:
    reduce(x, axes, out.dtype, out, True)


def _combine_blocks(
    reduce: Callable[..., Array], axes: Shape, count: int, x: Array, out: Array
) -> None:
    _reduce(reduce, axes, x, out)
    if count != 1:
        out /= count


def _reduces_rows(node: Node) -> bool:
    shape = iteration_shape(node)
    return (
        node.kind is Kind.REDUCE
        and len(shape) > 1
        and reduced_axes(node) == (len(shape) - 1,)
        and 0 < shape[-1] <= BLOCK_ELEMENTS
    )


def _is_ufunc_reduction(node: Node) -> bool:
    """Whether a ufunc does the reduction, so that it can also combine the blocks' results."""
    if node.kind is not Kind.REDUCE:
        return False
    given, made = node.refs[0].dtype, node.targets[0].dtype
    assert given is not None and made is not None
    same = given == made or (node.op_name != "mean" and given.kind in "biu" and made.kind in "biu")
    return node.op_name in _REDUCING_UFUNCS and same and not is_half(made)
