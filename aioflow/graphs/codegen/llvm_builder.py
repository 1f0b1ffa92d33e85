"""Emits expressions as LLVM vector instructions. A value that all lanes share has width 1."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import NamedTuple

from aioflow.devices.dtypes import is_bfloat16
from aioflow.devices.interface import DType
from aioflow.graphs.codegen import transcendentals
from aioflow.graphs.codegen.expressions import BOOL, FLOAT32, Expr, topological_order
from aioflow.tensor import dtypes

_INT16, _INT32 = dtypes.int16, dtypes.int32
_TESTS = {"equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le"}
_TESTS |= {"greater": "gt", "greater_equal": "ge"}
_BITWISE = {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
_INTEGER = _BITWISE | {"add": "add", "subtract": "sub", "multiply": "mul"}
_INSTRUCTIONS = {
    "b": _BITWISE | {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"},
    "u": _INTEGER,
    "i": _INTEGER | {"shift_left": "shl", "shift_right": "ashr"},
    "f": {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
    | {"negative": "fneg"},
}
# These call the C library for each element, which loses to NumPy on all but a few.
LIBRARY_CALLS = ("cos", "log10", "log2", "pow", "sin")
_INTRINSICS = {
    "b": {},
    "u": {"maximum": "umax", "minimum": "umin"},
    "i": {"maximum": "smax", "minimum": "smin"},
    "f": {name: name for name in ("ceil", "copysign", "floor", "rint", "sqrt", "trunc")}
    | {name: name for name in LIBRARY_CALLS}
    | {"abs": "fabs", "multiply_add": "fmuladd"},
}


class Vector(NamedTuple):
    text: str
    width: int


def supports(value: Expr) -> bool:
    if is_bfloat16(value.dtype):  # it is stored as i16, and only ever cast
        return value.op in ("cast", "load")
    if value.dtype.char not in "?bBhHiIlLqQfd":
        return False
    if value.op == "cast":  # LLVM leaves the result undefined where a float is out of range
        return value.args[0].dtype.kind != "f" or value.dtype.kind in "bf"
    if not value.args or value.op in ("reduce", "where", *_TESTS):
        return True
    return _is_basic(value) or _decompose(value) is not None


class Builder:
    """Collects the body of one function."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.known: dict[Expr, Vector] = {}

    def emit(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def call(self, intrinsic: str, result: str, arguments: Iterable[tuple[str, str]]) -> str:
        """Each argument is a type and a value."""
        kinds, texts = zip(*arguments, strict=True)
        self.declarations[f"declare {result} @llvm.{intrinsic}({', '.join(kinds)})"] = None
        given = ", ".join(map(" ".join, zip(kinds, texts, strict=True)))
        return self.emit(f"call {result} @llvm.{intrinsic}({given})")

    def compute(self, value: Expr) -> Vector:
        """Emit it, and any of its arguments that are not `known` yet. Loads must be known."""
        for each in topological_order([value], self.known):
            self.known[each] = self._vector(each)
        return self.known[value]

    def combine(self, reduction: Expr, *vectors: Vector) -> Vector:
        given = [Expr("given", reduction.dtype) for _ in vectors]
        self.known.update(zip(given, vectors, strict=True))
        return self.compute(Expr(reduction.detail, reduction.dtype, *given))

    def splat(self, vector: Vector, dtype: DType, width: int) -> Vector:
        return vector if vector.width == width else self.shuffle(vector, dtype, [0] * width)

    def shuffle(
        self, vector: Vector, dtype: DType, lanes: Iterable[int], other: str = "poison"
    ) -> Vector:
        kind, picked = vector_type(dtype, vector.width), list(lanes)
        mask = f"<{len(picked)} x i32> {constant_vector('i32', picked)}"
        text = self.emit(f"shufflevector {kind} {vector.text}, {kind} {other}, {mask}")
        return Vector(text, len(picked))

    def _vector(self, value: Expr) -> Vector:
        if value.op == "constant":
            return Vector(literal(value), 1)
        if not _is_basic(value) and (decomposed := _decompose(value)) is not None:
            return self.compute(decomposed)
        width = max(self.known[each].width for each in value.args)
        arguments = [
            (vector_type(each.dtype, width), self._operand(each, width)) for each in value.args
        ]
        op, given, result = value.op, value.args[-1].dtype, vector_type(value.dtype, width)
        first, texts = arguments[0][0], ", ".join(text for _, text in arguments)
        if op in _INTRINSICS.get(given.kind, ()):
            name = f"{_INTRINSICS[given.kind][op]}.{_suffix(given, width)}"
            return Vector(self.call(name, result, arguments), width)
        if op in _TESTS:
            instruction = f"{_comparison(_TESTS[op], given)} {first} {texts}"
        elif op == "where":
            instruction = f"select {', '.join(map(' '.join, arguments))}"
        elif op in ("cast", "bits"):
            conversion = "bitcast" if op == "bits" else _conversion(given, value.dtype)
            instruction = f"{conversion} {first} {texts} to {result}"
        else:
            instruction = f"{_INSTRUCTIONS[given.kind][op]} {first} {texts}"
        return Vector(self.emit(instruction), width)

    def _operand(self, value: Expr, width: int) -> str:
        if value.op == "constant":
            return literal(value)
        return self.splat(self.known[value], value.dtype, width).text


def scalar_type(dtype: DType) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


def vector_type(dtype: DType, width: int) -> str:
    return f"<{width} x {scalar_type(dtype)}>"


def _suffix(dtype: DType, width: int) -> str:
    """This type as it is spelled in the name of an overloaded intrinsic."""
    return f"v{width}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"


def constant_vector(kind: str, items: Iterable[object]) -> str:
    return f"<{', '.join(f'{kind} {each}' for each in items)}>"


def literal(value: Expr) -> str:
    """A constant as a vector of any width."""
    number = value.detail.item()
    text = f"0x{struct.pack('>d', number).hex()}" if value.dtype.kind == "f" else int(number)
    return f"splat ({scalar_type(value.dtype)} {text})"


def _is_basic(value: Expr) -> bool:
    kind = value.args[-1].dtype.kind
    return value.op in _INSTRUCTIONS.get(kind, ()) or value.op in _INTRINSICS.get(kind, ())


def _decompose(value: Expr) -> Expr | None:
    """An equivalent expression in ops that LLVM has, if there is one."""
    op, x = value.op, value.args[0]
    if op == "cast" and value.dtype == BOOL:
        return x.compare("not_equal", 0)
    if op == "cast" and is_bfloat16(x.dtype):
        return Expr("bits", FLOAT32, Expr("bits", _INT16, x).to(_INT32).apply("shift_left", 16))
    if op == "cast" and is_bfloat16(value.dtype):
        return Expr("bits", value.dtype, _upper_half(x).to(_INT16))
    if op == "bitwise_invert":
        return x.apply("bitwise_xor", ~x.like(0).detail)
    if x.dtype.kind == "i" and op in ("abs", "negative"):
        return x.like(0) - x if op == "negative" else x.apply("maximum", x.like(0) - x)
    if x.dtype.kind != "f":
        return None
    if op in ("maximum", "minimum"):
        better = x.compare("greater" if op == "maximum" else "less", value.args[1])
        return x.compare("not_equal", x).select(x, better.select(*value.args))
    if op in ("isfinite", "isinf"):
        return x.apply("abs").compare("less" if op == "isfinite" else "equal", float("inf"))
    return transcendentals.FUNCTIONS[op](x) if op in transcendentals.FUNCTIONS else None


def _upper_half(x: Expr) -> Expr:
    """Of a float32's bits, rounded to the nearest, and to even in a tie."""
    bits = Expr("bits", _INT32, x)
    rounded = bits + 0x7FFF + bits.apply("shift_right", 16).apply("bitwise_and", 1)
    return x.compare("equal", x).select(rounded.apply("shift_right", 16), 0x7FC0)


def _comparison(test: str, dtype: DType) -> str:
    if dtype.kind == "f":
        return f"fcmp {'u' if test == 'ne' else 'o'}{test}"
    return f"icmp {'' if test in ('eq', 'ne') else 's' if dtype.kind == 'i' else 'u'}{test}"


def _conversion(given: DType, made: DType) -> str:
    wider = given == BOOL or made.itemsize > given.itemsize
    if given.kind == "f":
        return "fpext" if wider else "fptrunc"
    if made.kind == "f":
        return "sitofp" if given.kind == "i" else "uitofp"
    if wider:
        return "sext" if given.kind == "i" else "zext"
    return "trunc" if made.itemsize < given.itemsize else "bitcast"
