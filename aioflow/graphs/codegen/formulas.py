"""What a node does to one element, by NumPy's rules for dtypes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aioflow.devices.dtypes import is_bfloat16, is_half, kind_of, load_bfloat16
from aioflow.devices.interface import DType
from aioflow.graphs.codegen.expressions import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    Expr,
    constant,
)
from aioflow.graphs.ir import Node
from aioflow.tensor import UFUNCS, dtypes, nn

_LONGEST_FLOAT32_SUM = 4096  # a longer one is added up in float64
_LOGICAL = {"logical_and": "bitwise_and", "logical_or": "bitwise_or", "logical_xor": "bitwise_xor"}
_COMBINING = {"max": "maximum", "min": "minimum", "any": "maximum", "all": "minimum"}


class Unsupported(Exception):
    """The op has no formula, or none for these dtypes."""


def result_of(node: Node, operands: Sequence[Any], count: int) -> Expr:
    """`operands` are expressions and Python numbers. A reduction runs over `count` elements."""
    dtype = node.targets[0].dtype
    assert dtype is not None
    if node.op_name in UFUNCS:
        return _ufunc(node.op_name, operands).to(dtype)
    if node.op_name not in _FORMULAS:
        raise Unsupported
    return _FORMULAS[node.op_name](_Call(node, operands, count, dtype)).to(dtype)


class _Call:
    def __init__(self, node: Node, operands: Sequence[Any], count: int, dtype: DType) -> None:
        self.name, self.params, self.operands = node.op_name, node.params, operands
        self.count, self.dtype = count, dtype

    def operand(self, position: int = 0) -> Expr:
        """In the result's dtype."""
        return _typed(self.operands[position], self.dtype)

    def widened(self, position: int = 0) -> Expr:
        """Like `operand`, but 16 bits are widened, since a formula would round at each step."""
        return _typed(self.operands[position], _compute_dtype(self.dtype))

    def sum(self, x: Expr) -> Expr:
        long = x.dtype == FLOAT32 and self.count > _LONGEST_FLOAT32_SUM
        return x.to(FLOAT64 if long else x.dtype).reduce("add").to(x.dtype)


def _compute_dtype(dtype: DType) -> DType:
    return FLOAT32 if is_half(dtype) else dtype


def _typed(operand: Any, dtype: DType) -> Expr:
    """Rounded to `dtype`, and then widened if that has 16 bits."""
    if isinstance(operand, Expr):
        return operand.to(dtype).to(_compute_dtype(dtype))
    try:
        with np.errstate(all="raise", under="ignore"):
            return constant(np.array(operand, dtype), _compute_dtype(dtype))
    except (ArithmeticError, TypeError, ValueError):
        raise Unsupported from None  # the op runs unfused, and raises its own error


def _ufunc(name: str, operands: Sequence[Any]) -> Expr:
    if name == "logical_not":
        return _typed(operands[0], BOOL).apply("bitwise_invert")
    if name in _LOGICAL:
        return Expr(_LOGICAL[name], BOOL, *[_typed(each, BOOL) for each in operands])
    kinds = [
        each.dtype if isinstance(each, Expr) else BOOL if type(each) is bool else type(each)
        for each in operands
    ]
    given, *others, made = _resolved(name, kinds)
    if kind_of(given) not in "biuf" or any(each != given for each in others):
        raise Unsupported
    if name == "nextafter" and given != _compute_dtype(given):
        raise Unsupported
    first, *rest = [_typed(each, given) for each in operands]
    if name == "pow" and rest[0].op == "constant" and rest[0].detail == 2:
        name, rest = "square", []
    if name in _SHORTHANDS and (name != "reciprocal" or kind_of(given) == "f"):
        return _SHORTHANDS[name](first).to(made)
    if name in ("ceil", "floor", "trunc") and kind_of(given) != "f":
        return first
    if name in ("isfinite", "isinf") and kind_of(given) != "f":
        return constant(name == "isfinite", BOOL)
    return Expr(name, _compute_dtype(made), first, *rest).to(made)


def _resolved(name: str, kinds: Sequence[Any]) -> Sequence[DType]:
    """The dtypes that a ufunc takes and gives. bfloat16 follows float16's rules."""
    replaced = [isinstance(each, np.dtype) and is_bfloat16(each) for each in kinds]
    if not any(replaced):
        return UFUNCS[name].resolve_dtypes((*kinds, None))
    stand_in = FLOAT32 if dtypes.float16 in kinds else dtypes.float16
    stand_ins = [stand_in if is_it else each for each, is_it in zip(kinds, replaced, strict=True)]
    found = UFUNCS[name].resolve_dtypes((*stand_ins, None))
    return [load_bfloat16() if each == dtypes.float16 else each for each in found]


def _round(call: _Call) -> Expr:
    return call.operand().apply("rint") if kind_of(call.dtype) == "f" else call.operand()


def _sigmoid(x: Expr, numerator: Expr | float = 1) -> Expr:
    return x.like(numerator) / (x.apply("negative").apply("exp") + 1)


def _gelu(call: _Call) -> Expr:
    x, rough = call.widened(), call.params["rough"]
    if x.dtype == FLOAT64 and not rough:
        return x * 0.5 * (x * -math.sqrt(0.5)).apply("erfc")
    scale, offset = nn.GELU_ROUGH if rough else nn.GELU_FITTED
    level = square = x * x
    for numerator, shift in () if rough else nn.GELU_FRACTIONS:
        level = x.like(numerator) / (level + shift) + square
    return _sigmoid((level + offset) * (2 * scale) * x, x)


def _softmax(call: _Call) -> Expr:
    x = call.widened()
    shifted = x - x.reduce("maximum")
    total = call.sum(powers := shifted.apply("exp"))
    return powers * (x.like(1) / total) if call.name == "softmax" else shifted - total.apply("log")


def _layer_norm(call: _Call) -> Expr:
    x = call.widened()
    x -= call.sum(x) / call.count
    x *= x.like(1) / (call.sum(x * x) / call.count + float(call.params["eps"])).apply("sqrt")
    if call.params["weighted"]:
        x *= call.widened(1)
    biased: bool = len(call.operands) > 1 + call.params["weighted"]
    return x + call.widened(-1) if biased else x


def _variance(call: _Call) -> Expr:
    x = call.widened()
    degrees_of_freedom: float = call.count - call.params.get("ddof", 0)
    if degrees_of_freedom <= 0:
        raise Unsupported
    x -= call.sum(x) / call.count
    variance = call.sum(x * x) / degrees_of_freedom
    return variance if call.name == "var" else variance.apply("sqrt")


def _arg_extreme(call: _Call) -> Expr:
    """The index of the first extreme element, or of the first NaN."""
    x: Expr = _typed(call.operands[0], call.operands[0].dtype)
    extreme = x.compare("equal", x.reduce(_COMBINING[call.name.removeprefix("arg")]))
    found = extreme.apply("bitwise_or", x.compare("not_equal", x))
    index = Expr("index", np.dtype("i") if call.count < 1 << 31 else INT64, inner=True)
    return found.select(index, call.count).reduce("minimum")


_SHORTHANDS: dict[str, Callable[[Expr], Expr]] = {
    "conj": lambda x: x,
    "isnan": lambda x: x.compare("not_equal", x),
    "positive": lambda x: x,
    "reciprocal": lambda x: x.like(1) / x,
    "square": lambda x: x * x,
}
_FORMULAS: dict[str, Callable[[_Call], Expr]] = {
    **dict.fromkeys(["astype", "copy", "floating", "full", "spread"], _Call.operand),
    **dict.fromkeys(_COMBINING, lambda call: call.operand().reduce(_COMBINING[call.name])),
    **dict.fromkeys(["argmax", "argmin"], _arg_extreme),
    **dict.fromkeys(["softmax", "log_softmax"], _softmax),
    **dict.fromkeys(["std", "var"], _variance),
    "clip": lambda call: (
        call.operand().apply("maximum", call.operand(1)).apply("minimum", call.operand(2))
    ),
    "full_like": lambda call: call.operand(1),
    "gelu": _gelu,
    "layer_norm": _layer_norm,
    "matmul": lambda call: call.sum(call.widened(0) * call.widened(1)),
    "mean": lambda call: call.sum(call.widened()) / call.count,
    "prod": lambda call: call.operand().reduce("multiply"),
    "round": _round,
    "sigmoid": lambda call: _sigmoid(call.widened()),
    "sum": lambda call: call.sum(call.operand()),
    "where": lambda call: _typed(call.operands[0], BOOL).select(call.operand(1), call.operand(2)),
}
