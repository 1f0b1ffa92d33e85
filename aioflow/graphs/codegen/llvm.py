"""Writes a loop nest as LLVM IR, vectorised along the axis that varies fastest."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from aioflow.devices.interface import DType
from aioflow.graphs.codegen.expressions import (
    BOOL,
    INT64,
    Expr,
    identity_element,
    topological_order,
)
from aioflow.graphs.codegen.llvm_builder import (
    Builder,
    Vector,
    constant_vector,
    literal,
    scalar_type,
    vector_type,
)
from aioflow.graphs.codegen.loop_nest import Access, Axis, Pass, Schedule

LANES = 16
_BYTE = np.dtype(np.uint8)

Totals = dict[Expr, Vector]  # the reductions so far


class FunctionSource:
    """The function takes a range of its outer loop, the accesses' offsets and the slots' arrays.

    The range lies within `extent`, and starts at a multiple of `step`.
    """

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._builder = schedule, Builder()
        self._block = "entry"
        self._along_rows = schedule.space.reduces_rows
        self._pointers: dict[Access, str] = {}
        self._strides: Mapping[Access, int] = {}  # between the lanes of a vector
        self._index = "0"  # the first lane's index along the reduced axes
        self._width = 1
        leading = schedule.outer if self._along_rows else schedule.outer[:-1]
        self.extent = math.prod(each.length for each in leading or schedule.outer)
        self.step = 1 if leading else LANES
        self._open_arrays()
        if leading:
            self._loop("%start", "%end", 1, {}, partial(self._row, leading))
        else:
            self._vectors("%start", "%end", schedule.outer[0], {}, self._point)
        parameters = ["i64 %start", "i64 %end"]
        parameters += [f"i64 %shift{number}" for number in range(len(schedule.shifted))]
        parameters += [f"ptr %array{number}" for number in range(len(schedule.slots))]
        head = f"define private void @region({', '.join(parameters)}) nounwind {{\nentry:"
        self.text = "\n".join(
            [head, *self._builder.lines, "ret void\n}", *self._builder.declarations]
        )

    def _open_arrays(self) -> None:
        schedule = self._schedule
        self._pointers = {
            each: f"%array{schedule.slots.index(each.slot)}" for each in schedule.accesses
        }
        for number, access in enumerate(schedule.shifted):
            self._move(f"%shift{number}", {access: 1})

    def _row(self, axes: Sequence[Axis], index: str, totals: Totals) -> Totals:
        self._move_along(axes, index)
        if self._along_rows:
            return self._point(totals)
        last = self._schedule.outer[-1]
        return self._vectors(0, last.length, last, totals, self._point)

    def _point(self, totals: Totals) -> Totals:
        """One iteration of the outer loop, or a vector of them."""
        for each in self._schedule.passes:
            self._compute(each.invariants)
            self._pass(each)
        self._compute(self._schedule.last)
        self._store(self._schedule.last_stores)
        return totals

    def _pass(self, one: Pass) -> None:
        builder, inner = self._builder, self._schedule.inner
        width = min(LANES, 1 << (inner[-1].length - 1).bit_length())
        width = width if self._along_rows else self._width
        totals = {each: Vector(literal(identity_element(each)), width) for each in one.reductions}
        leading = inner[:-1] if self._along_rows else inner

        def step(index: str, totals: Totals) -> Totals:
            self._move_along(leading, index)
            if not self._along_rows:
                self._index = index
                return self._accumulate(one, totals)
            self._index = builder.emit(f"mul i64 {index}, {inner[-1].length}")
            return self._vectors(
                0, inner[-1].length, inner[-1], totals, partial(self._accumulate, one)
            )

        totals = self._loop(0, math.prod(each.length for each in leading), 1, totals, step)
        for each, total in totals.items():
            while self._along_rows and (half := total.width // 2):
                halves = [
                    builder.shuffle(total, each.dtype, range(at, at + half)) for at in (0, half)
                ]
                total = builder.combine(each, *halves)
            builder.known[each] = total

    def _accumulate(self, one: Pass, totals: Totals) -> Totals:
        builder, found = self._builder, {}
        terms = [each.args[0] for each in one.reductions]
        self._compute(topological_order([*terms, *one.stores.values()], builder.known))
        for each, total in totals.items():
            term = builder.splat(builder.known[each.args[0]], each.dtype, self._width)
            if term.width < total.width:
                lanes = [min(lane, term.width) for lane in range(total.width)]
                term = builder.shuffle(term, each.dtype, lanes, literal(identity_element(each)))
            found[each] = builder.combine(each, total, term)
        self._store(one.stores)
        return found

    def _vectors(
        self, start: int | str, end: int | str, axis: Axis, totals: Totals,
        body: Callable[[Totals], Totals],
    ) -> Totals:  # fmt: skip
        """Whole vectors along `axis`, and a shorter one if its end is reached."""

        def step(width: int, index: str, totals: Totals) -> Totals:
            self._move(index, axis.strides)
            self._width, self._strides = width, axis.strides
            self._index = self._builder.emit(f"add i64 {self._index}, {index}")
            return body(totals)

        edge = (
            end // LANES * LANES
            if isinstance(end, int)
            else self._builder.emit(f"and i64 {end}, -{LANES}")
        )
        if axis.length >= LANES:
            totals = self._loop(start, edge, LANES, totals, partial(step, LANES))
        if rest := axis.length % LANES:
            totals = self._loop(edge, end, LANES, totals, partial(step, rest))
        return totals

    def _loop(
        self, start: int | str, end: int | str, step: int, totals: Totals,
        body: Callable[[str, Totals], Totals],
    ) -> Totals:  # fmt: skip
        """A loop around `body`. Only the totals outlive it: values and pointers are restored."""
        builder = self._builder
        outside = dict(builder.known), dict(self._pointers), self._width, self._strides, self._index
        if isinstance(start, int) and isinstance(end, int) and end - start <= step:
            current = body(str(start), totals)
        else:
            label, entry = f"loop{len(builder.lines)}", self._block
            builder.lines += [f"br label %{label}", f"{label}:"]
            first_phi = len(builder.lines)
            index = builder.emit(f"phi i64 [{start}, %{entry}]")
            current = {
                each: Vector(
                    builder.emit(f"phi {vector_type(each.dtype, width)} [{text}, %{entry}]"), width
                )
                for each, (text, width) in totals.items()
            }
            more = builder.emit(f"icmp slt i64 {index}, {end}")
            builder.lines += [
                f"br i1 {more}, label %{label}.body, label %{label}.end",
                f"{label}.body:",
            ]
            self._block = f"{label}.body"
            following = [each.text for each in body(index, current).values()]
            for at, text in enumerate([builder.emit(f"add nsw i64 {index}, {step}"), *following]):
                builder.lines[first_phi + at] += f", [{text}, %{self._block}]"
            builder.lines += [f"br label %{label}", f"{label}.end:"]
            self._block = f"{label}.end"
        builder.known, self._pointers, self._width, self._strides, self._index = outside
        return current

    def _move_along(self, axes: Sequence[Axis], index: str) -> None:
        """The first axis's length does not appear, so batches of any size share a function."""
        for axis in axes[:0:-1]:
            self._move(self._builder.emit(f"urem i64 {index}, {axis.length}"), axis.strides)
            index = self._builder.emit(f"udiv i64 {index}, {axis.length}")
        if axes:
            self._move(index, axes[0].strides)

    def _move(self, index: str, strides: Mapping[Access, int]) -> None:
        emit = self._builder.emit
        for access, stride in strides.items():
            if stride:
                distance = emit(f"mul i64 {index}, {stride * _stored(access).itemsize}")
                pointer = self._pointers[access]
                self._pointers[access] = emit(f"getelementptr i8, ptr {pointer}, i64 {distance}")

    def _compute(self, values: Sequence[Expr]) -> None:
        for value in values:
            if value.op == "load":
                self._builder.known[value] = self._load(value.detail)
            elif value.op == "index":
                self._builder.known[value] = self._positions(value.dtype)
            else:
                self._builder.compute(value)

    def _positions(self, dtype: DType) -> Vector:
        builder, width = self._builder, self._width if self._along_rows else 1
        first = Vector(builder.emit(f"bitcast i64 {self._index} to <1 x i64>"), 1)
        spread, given = builder.splat(first, INT64, width).text, Expr("given", INT64)
        each = builder.emit(f"add <{width} x i64> {spread}, {constant_vector('i64', range(width))}")
        builder.known[given] = Vector(each, width)
        return builder.compute(given.to(dtype))

    def _load(self, access: Access) -> Vector:
        builder, dtype, stride = self._builder, _stored(access), self._strides.get(access, 0)
        width = self._width if stride else 1
        kind = vector_type(dtype, width)
        if stride == 1 or width == 1:
            text = builder.emit(f"load {kind}, ptr {self._pointers[access]}, align 1")
        else:
            text = "poison"
            for lane in range(width):
                element = builder.emit(f"load {scalar_type(dtype)}, {self._lane(access, lane)}")
                text = builder.emit(
                    f"insertelement {kind} {text}, {scalar_type(dtype)} {element}, i32 {lane}"
                )
        if access.slot.spec.dtype == BOOL:
            text = builder.emit(f"icmp ne {kind} {text}, zeroinitializer")
        return Vector(text, width)

    def _store(self, stores: Mapping[Access, Expr]) -> None:
        builder, width = self._builder, self._width
        for access, value in stores.items():
            dtype = _stored(access)
            text, kind = (
                builder.splat(builder.compute(value.to(dtype)), dtype, width).text,
                vector_type(dtype, width),
            )
            if width == 1 or self._strides[access] == 1:
                builder.lines.append(f"store {kind} {text}, ptr {self._pointers[access]}, align 1")
                continue
            for lane in range(width):
                element = builder.emit(f"extractelement {kind} {text}, i32 {lane}")
                builder.lines.append(
                    f"store {scalar_type(dtype)} {element}, {self._lane(access, lane)}"
                )

    def _lane(self, access: Access, lane: int) -> str:
        distance = lane * self._strides[access] * _stored(access).itemsize
        pointer = self._builder.emit(
            f"getelementptr i8, ptr {self._pointers[access]}, i64 {distance}"
        )
        return f"ptr {pointer}, align 1"


def _stored(access: Access) -> DType:
    dtype = access.slot.spec.dtype
    assert dtype is not None
    return _BYTE if dtype == BOOL else dtype
