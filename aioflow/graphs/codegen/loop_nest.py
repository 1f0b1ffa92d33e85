"""The loops of one kernel.

An outer loop runs over the axes of a shape that are kept. Inside it are passes: inner loops over
the reduced axes. A sum needs one pass, and a softmax three: the maximum, the sum and the division.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

from aioflow.devices.interface import Shape
from aioflow.graphs.codegen import formulas
from aioflow.graphs.codegen.expressions import Expr, topological_order
from aioflow.graphs.ir import (
    Kind,
    Node,
    Ref,
    Slot,
    iteration_shape,
    matmul_size,
    reduced_axes,
    ref_to,
)
from aioflow.tensor import Layout, layout, shapes

_NORMALIZATIONS = ("softmax", "log_softmax", "layer_norm")


class Access(NamedTuple):
    """Which element of a slot each iteration uses: `offset`, plus its indices times `strides`."""

    slot: Slot
    offset: int
    strides: Shape


class IterationSpace(NamedTuple):
    """The shape that a node loops over, and the axes that it reduces, if any."""

    shape: Shape
    axes: Shape | None

    @property
    def inner(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes or ())

    @property
    def outer(self) -> int:
        return math.prod(self.shape) // self.inner

    @property
    def reduces_rows(self) -> bool:
        """Whether the axis that varies fastest is a reduced one."""
        long = [axis for axis, length in enumerate(self.shape) if length > 1]
        return bool(long) and long[-1] in (self.axes or ())


def iteration_space(node: Node) -> IterationSpace | None:
    refs = [*node.refs, *node.targets]
    if (
        node.op is None
        or node.kind is Kind.RETURNS_RESULT
        or not all(ref.is_static and ref.size for ref in refs)
    ):
        return None
    if node.kind is Kind.ELEMENTWISE:
        return IterationSpace(iteration_shape(node), None)
    if node.kind is Kind.REDUCE:
        return IterationSpace(iteration_shape(node), reduced_axes(node))
    shape = iteration_shape(node)
    if node.op_name in _NORMALIZATIONS:
        return IterationSpace(
            shape, tuple(sorted(shapes.axes_of(node.params.get("axis", (-1,)), len(shape))))
        )
    if matmul_size(node) and (len(refs[0].shape or ()) > 1 or len(refs[1].shape or ()) == 1):
        return IterationSpace((*shape, _layout(refs[0]).shape[-1]), (len(shape),))
    return None


class LoopNest:
    """Nodes that share their loops. Values pass between them in registers, and stores come last."""

    def __init__(self, shape: Shape) -> None:
        self.space = IterationSpace(shape, None)
        self.nodes: list[Node] = []
        self.passes = 0
        self.values: dict[Access, Expr] = {}  # what each element holds so far
        self.written: dict[Slot, Access] = {}
        self._accesses: dict[Slot, set[Access]] = {}

    def add(
        self, node: Node, own: IterationSpace, allowed: Callable[[IterationSpace, int], bool]
    ) -> bool:
        """Add a node whose space is `own`, unless it does not fit or is not `allowed`."""
        space = self.space if own.axes is None else own
        if space.shape != self.space.shape or self.space.axes not in (None, space.axes):
            return False
        if space != self.space and self.nodes:  # the first reduction: redo the earlier nodes
            nest = LoopNest(space.shape)
            nest.space = space
            if not all(
                nest.add(x, IterationSpace(iteration_shape(x), None), allowed) for x in self.nodes
            ):
                return False
            if added := nest.add(node, own, allowed):
                vars(self).update(vars(nest))
            return added
        accesses = _accesses(node, own, space)
        if accesses is None:
            return False
        *reads, target = accesses
        # Iterations run in any order, so none may touch an element that another writes.
        if any(self.written.get(each.slot, each) != each for each in reads):
            return False
        if self._accesses.get(target.slot, {target}) != {target}:
            return False
        values = {each: self.values.get(each) or _load(each, space) for each in reads}
        loaded = map(values.__getitem__, reads)
        operands = [next(loaded) if type(each) is Ref else each.array for each in node.operands]  # type: ignore[union-attr]
        result = formulas.result_of(node, operands, space.inner)
        passes = max(self.passes, result.depth + _is_inner(target, space))
        if not allowed(space, passes):
            return False
        self.space, self.passes = space, passes
        self.nodes.append(node)
        self.values |= {**values, target: result}
        self.written[target.slot] = target
        for each in accesses:
            self._accesses.setdefault(each.slot, set()).add(each)
        return True


class Axis(NamedTuple):
    length: int
    strides: dict[Access, int]


class Pass(NamedTuple):
    """One loop over the reduced axes."""

    invariants: list[Expr]  # computed before the loop
    reductions: list[Expr]
    stores: dict[Access, Expr]


class Schedule:
    """What a finished nest computes and stores in each loop. It omits the slots in `unstored`."""

    def __init__(self, nest: LoopNest, unstored: Set[Slot]) -> None:
        space = self.space = nest.space
        stores = {at: nest.values[at] for slot, at in nest.written.items() if slot not in unstored}
        values = topological_order(stores.values())
        loads = [each for each in values if each.op == "load"]
        self.accesses = list(dict.fromkeys([*[each.detail for each in loads], *stores]))
        self.slots = list(dict.fromkeys(each.slot for each in self.accesses))
        self.arguments = [ref_to(slot) for slot in self.slots]
        self.written = {each.slot for each in stores}
        self.shifted = [each for each in self.accesses if each.offset]
        reduced = space.axes or ()
        self.outer = self._merged([at for at in range(len(space.shape)) if at not in reduced])
        self.inner = self._merged(reduced)
        inner_stores = {at: value for at, value in stores.items() if _is_inner(at, space)}
        self.last_stores = {at: value for at, value in stores.items() if at not in inner_stores}
        count = max([0, *[value.depth + (at in inner_stores) for at, value in stores.items()]])
        # Loop-invariant loads come before any store, which another GPU thread may be the one to do.
        ready = [each for each in values if not each.inner and each.op != "reduce"]
        self.passes = [
            Pass(
                [each for each in ready if each.depth == depth],
                [each for each in values if each.op == "reduce" and each.depth == depth + 1],
                inner_stores if depth == count - 1 else {},
            )
            for depth in range(count)
        ]
        self.last = [each for each in ready if each.depth == count]

    def _merged(self, axes: Sequence[int]) -> list[Axis]:
        """The axes, with neighbours merged where every access is contiguous across them."""
        merged: list[Axis] = []
        for axis in axes:
            if (length := self.space.shape[axis]) > 1:
                strides = {each: each.strides[axis] for each in self.accesses}
                if merged and merged[-1].strides == {at: n * length for at, n in strides.items()}:
                    length *= merged.pop().length
                merged.append(Axis(length, strides))
        return merged or [Axis(1, dict.fromkeys(self.accesses, 0))]


def _accesses(node: Node, own: IterationSpace, space: IterationSpace) -> list[Access] | None:
    """Those of the node's tensors and then of its target; None if it does not fit `space`."""
    ndim, reduced = len(space.shape), space.axes or ()
    every = list(range(ndim))
    kept = [axis for axis in every if axis not in reduced]
    refs = [*node.refs, node.targets[0]]
    if matmul_size(node) and len(refs[1].shape or ()) == 1:
        axes = [every, every[-1:], kept]
    elif matmul_size(node):
        *batch, rows, columns, common = every
        axes = [[*batch, rows, common], [*batch, common, columns], kept]
    elif node.kind is Kind.REDUCE:
        axes = [every, every if node.params["keepdims"] else kept]
    elif own.shape in (space.shape, tuple(1 if at in reduced else space.shape[at] for at in every)):
        axes = [every] * len(refs)
    elif own.shape == tuple(space.shape[at] for at in kept):
        axes = [kept] * len(refs)
    else:
        return None
    return [_access(ref, along, ndim) for ref, along in zip(refs, axes, strict=True)]


def _access(ref: Ref, axes: Sequence[int], ndim: int) -> Access:
    """The axes of `ref` are matched with `axes` from the right, as in broadcasting."""
    offset, shape, steps = _layout(ref)
    strides = [0] * ndim
    for axis, length, step in zip(axes[::-1], shape[::-1], steps[::-1], strict=False):
        strides[axis] = step if length > 1 else 0
    return Access(ref.slot, offset, tuple(strides))


def _layout(ref: Ref) -> Layout:
    return ref.view if type(ref.view) is Layout else layout.contiguous(ref.shape or ())


def _is_inner(access: Access, space: IterationSpace) -> bool:
    return any(access.strides[axis] for axis in space.axes or ())


def _load(access: Access, space: IterationSpace) -> Expr:
    dtype = access.slot.spec.dtype
    assert dtype is not None
    return Expr("load", dtype, detail=access, inner=_is_inner(access, space))
