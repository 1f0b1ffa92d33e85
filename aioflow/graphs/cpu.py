"""Graphs on the CPU: NumPy calls with all decided beforehand, and large regions block by block."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence, Set
from functools import partial
from typing import Any

import numpy as np

from aioflow.devices.cpu.elementwise import SPLIT_ELEMENTS
from aioflow.devices.cpu.matmul import SERIAL_PRODUCTS
from aioflow.devices.interface import Array, Shape
from aioflow.graphs import blame
from aioflow.graphs.backends import Call
from aioflow.graphs.nodes import Kind, Node, Operand, Ref, Slot, domain, reduced_axes
from aioflow.tensor.blockwise import BLOCK_ELEMENTS, Blockwise, direct_call
from aioflow.tensor.storage import Scalar
from aioflow.tensor.table import OPS, UFUNCS

_BLOCKED_ELEMENTS = 2 * BLOCK_ELEMENTS
_SPLIT_PRODUCTS = 1 << 23
_COMBINERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "all": np.logical_and,
    "any": np.logical_or,
}


def fuses(earlier: Node, later: Node) -> bool:
    if earlier.kind is Kind.REDUCE and not (_by_rows(earlier) and earlier.params["keepdims"]):
        return False
    if later.kind is Kind.REDUCE and not (_by_rows(later) or _combinable(later)):
        return False
    first, second = domain(earlier), domain(later)
    if first == second:
        return True
    # Blocks hold whole rows, so what is made from a row can be spread over it again.
    return (
        len(first) == len(second) > 1
        and first[:-1] == second[:-1]
        and 0 < min(first[-1], second[-1]) <= max(first[-1], second[-1]) <= BLOCK_ELEMENTS
    )


def microseconds(nodes: Sequence[Node]) -> float:
    total = 0.0
    for node in nodes:
        size = max([0, *[each.size for each in (*node.targets, *node.refs)]])
        if (products := _products(node)) is not None:
            total += 1 + (products / 40_000 if products < _SPLIT_PRODUCTS else 0)
        else:  # what is larger takes all the cores anyway
            total += 1 + (size / 4000 if size < SPLIT_ELEMENTS else 0)
    return total


def single(node: Node) -> Call:
    out = node.targets[0] if node.targets else None
    products = _products(node)
    if out is not None and products is not None and products <= SERIAL_PRODUCTS:
        return Call(np.matmul, [*node.operands, out])
    if node.kind in (Kind.MAP, Kind.REDUCE) and math.prod(domain(node)) < SPLIT_ELEMENTS:
        function, operands = _direct(node)
        return Call(function, [*operands, *node.targets])
    return Call(node.function, [*node.targets, *node.operands])


def fused(nodes: Sequence[Node], inner: Set[Slot]) -> Call | None:
    if len(nodes) < 2:
        return None
    shape = max(map(domain, nodes), key=math.prod)
    if math.prod(shape) < _BLOCKED_ELEMENTS:
        return None
    whole_rows = any(domain(each) != shape or _by_rows(each) for each in nodes)
    itemsize = max(each.targets[0].slot.spec.dtype.itemsize for each in nodes)  # type: ignore[union-attr]
    program = Blockwise(shape, itemsize, whole_rows=whole_rows)
    places: dict[Ref, int] = {}
    arguments: list[Ref] = []
    last_uses = {ref.slot: node for node in nodes for ref in (*node.refs, *node.targets)}

    def place(each: Operand, shape: Shape | None = None) -> int:
        if type(each) is Scalar:
            return program.constant(each.array)
        assert type(each) is Ref and each.shape is not None and each.dtype is not None
        if each not in places:
            if each.slot in inner and not (node.kind is Kind.REDUCE and not _stays(node)):
                places[each] = program.scratch(each.shape, each.dtype)
            else:
                places[each] = program.array(shape or each.shape)
                arguments.append(each)
        return places[each]

    for node in nodes:
        (function, operands), (out,) = _direct(node), node.targets
        inputs = [place(each) for each in operands]
        spent = {ref for ref in node.refs if ref.slot in inner and last_uses[ref.slot] is node}
        for ref in spent - {out} if node.kind is Kind.MAP else ():
            program.release(places[ref])
        note = partial(blame.note, node)
        if node.kind is Kind.MAP:
            program.call(blame.guarded(node, function), [*inputs, place(out)], note)
            continue
        axes = reduced_axes(node)
        kept = tuple(1 if axis in axes else n for axis, n in enumerate(domain(node)))
        if program.cuts(axes):
            combine = _COMBINERS[node.name].reduce
            count = math.prod(domain(node)) // math.prod(kept) if node.name == "mean" else 1
            arguments.append(out)
            partials = program.partials(
                kept, axes, partial(_finish, combine, axes, count), out.dtype
            )
            function = partial(_reduce, combine, axes)
            program.call(blame.guarded(node, function), [*inputs, partials], note)
        else:
            function = _reduction(node, keepdims=True)
            program.call(blame.guarded(node, function), [*inputs, place(out, kept)], note)
        for ref in spent:
            program.release(places[ref])
    return Call(program.run, arguments)


def _stays(reduction: Node) -> bool:
    return _by_rows(reduction) and reduction.params["keepdims"]


def _direct(node: Node) -> tuple[Callable[..., object], Sequence[Operand]]:
    """A function of the operands and then the result, for a size that needs no splitting."""
    assert node.op is not None
    if node.kind is Kind.REDUCE:
        return _reduction(node, keepdims=node.params["keepdims"]), node.operands
    return direct_call(node.op, node.params), _with_typed_numbers(node)


def _with_typed_numbers(node: Node) -> Sequence[Operand]:
    """NumPy takes 0.4 µs to convert a Python number, on every call."""
    dtypes = {each.dtype for each in node.refs}
    if node.op is None or node.op.name not in UFUNCS or len(dtypes) != 1:
        return node.operands
    (dtype,) = dtypes
    if dtype is None or dtype.char not in "fd":
        return node.operands

    def typed(each: Any) -> Operand:
        real = type(each) is Scalar and type(each.array) in (int, float)
        safe = real and (each.array == 0 or 1e-30 < abs(each.array) < 1e15)
        return Scalar(np.array(each.array, dtype)) if safe else each  # type: ignore[arg-type]

    return node.operands if "logical" in node.name else [typed(each) for each in node.operands]


def _reduction(node: Node, *, keepdims: bool) -> Callable[[Array, Array], object]:
    axes, op = reduced_axes(node), node.op
    assert op is not None
    if _combinable(node) and math.prod(domain(node)):
        reduce = _COMBINERS[node.name].reduce
        if node.name != "mean":
            return lambda x, out: reduce(x, axes, out.dtype, out, keepdims)
        count = math.prod(domain(node)) // node.targets[0].size
        return lambda x, out: np.divide(reduce(x, axes, None, out, keepdims), count, out)
    params = node.params | {"keepdims": keepdims}
    return lambda x, out: op.compute(node.device, out, x, **params)


def _reduce(reduce: Callable[..., Array], axes: Shape, x: Array, out: Array) -> None:
    reduce(x, axes, out.dtype, out, True)


def _finish(reduce: Callable[..., Array], axes: Shape, count: int, x: Array, out: Array) -> None:
    _reduce(reduce, axes, x, out)
    if count != 1:
        out /= count


def _by_rows(node: Node) -> bool:
    shape = domain(node)
    return (
        node.kind is Kind.REDUCE
        and len(shape) > 1
        and reduced_axes(node) == (len(shape) - 1,)
        and 0 < shape[-1] <= BLOCK_ELEMENTS
    )


def _combinable(node: Node) -> bool:
    """Whether a ufunc does the reduction, so that it can also join the results of blocks."""
    given, made = node.refs[0].dtype, node.targets[0].dtype
    assert given is not None and made is not None
    same = given == made or (node.name != "mean" and given.kind in "biu" and made.kind in "biu")
    return node.name in _COMBINERS and same and made != np.float16


def _products(node: Node) -> int | None:
    if node.op is not OPS["matmul"] or node.kind is not Kind.FILL:
        return None
    return node.targets[0].size * (node.refs[0].shape or (1,))[-1]
