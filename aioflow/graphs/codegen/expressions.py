"""Expressions on single elements, with every cast spelled out."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from aioflow.devices.interface import DType

BOOL, INT64, FLOAT32, FLOAT64 = map(np.dtype, "?qfd")


class Value:
    """`op` of `args`. The `detail` of "load" is where, of "constant" the number, and of "reduce"
    the op that combines."""

    __slots__ = ("args", "depth", "detail", "dtype", "inner", "op")

    def __init__(
        self, op: str, dtype: DType, *args: Value, detail: Any = None, inner: bool = False
    ) -> None:
        self.op, self.dtype, self.args, self.detail = op, dtype, args, detail
        depth = 0
        for each in args:
            inner, depth = inner or each.inner, max(depth, each.depth)
        self.inner: bool = inner and op != "reduce"  # whether it varies along the reduced axes
        self.depth: int = depth + (op == "reduce")  # how many reductions in a row it waits for

    def to(self, dtype: DType) -> Value:
        return self if self.dtype == dtype else Value("cast", dtype, self)

    def apply(self, op: str, *others: Value | float) -> Value:
        return Value(op, self.dtype, self, *map(self.like, others))

    def test(self, op: str, other: Value | float) -> Value:
        return Value(op, BOOL, self, self.like(other))

    def choose(self, chosen: Value, other: Value | float) -> Value:
        return Value("where", chosen.dtype, self, chosen, chosen.like(other))

    def reduce(self, op: str) -> Value:
        return Value("reduce", self.dtype, self, detail=op)

    def like(self, number: Value | float) -> Value:
        return number if isinstance(number, Value) else constant(number, self.dtype)

    def __add__(self, other: Value | float) -> Value:
        return self.apply("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self.apply("subtract", other)

    def __mul__(self, other: Value | float) -> Value:
        return self.apply("multiply", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self.apply("divide", other)


def constant(number: Any, dtype: DType) -> Value:
    return Value("constant", dtype, detail=dtype.type(number))


def neutral(reduction: Value) -> Value:
    """What its accumulator starts from."""
    op, dtype = reduction.detail, reduction.dtype
    if op in ("add", "multiply") or dtype == BOOL:
        return constant(op in ("multiply", "minimum"), dtype)
    if dtype.kind == "f":
        return constant(np.inf if op == "minimum" else -np.inf, dtype)
    return constant(np.iinfo(dtype).max if op == "minimum" else np.iinfo(dtype).min, dtype)


def polynomial(x: Value, terms: Iterable[float]) -> Value:
    """With the lowest term first."""
    *lower, highest = terms
    total = x.like(highest)
    for term in reversed(lower):
        total = total.apply("multiply_add", x, term)
    return total


def in_order(roots: Iterable[Value], known: Container[Value] = ()) -> list[Value]:
    """All that `roots` need beyond what is `known`, each after its arguments."""
    found: dict[Value, None] = {}
    stack = list(roots)[::-1]
    while stack:
        value = stack[-1]
        if value in found or value in known:
            stack.pop()
        elif missing := [each for each in value.args if each not in found and each not in known]:
            stack += missing[::-1]
        else:
            found[stack.pop()] = None
    return list(found)
