"""Expressions on single elements, in which every cast is explicit."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from aioflow.devices.dtypes import is_bfloat16
from aioflow.devices.interface import DType

BOOL, INT64, FLOAT32, FLOAT64 = map(np.dtype, "?qfd")


class Expr:
    """`op` applied to `args`.

    `detail` is the `Access` of a "load", the number of a "constant", or the op of a "reduce".
    """

    __slots__ = ("args", "depth", "detail", "dtype", "inner", "op")

    def __init__(
        self, op: str, dtype: DType, *args: Expr, detail: Any = None, inner: bool = False
    ) -> None:
        self.op, self.dtype, self.args, self.detail = op, dtype, args, detail
        depth = 0
        for each in args:
            inner, depth = inner or each.inner, max(depth, each.depth)
        self.inner: bool = inner and op != "reduce"  # whether it varies along the reduced axes
        self.depth: int = depth + (op == "reduce")  # the longest chain of reductions below it

    def to(self, dtype: DType) -> Expr:
        if self.dtype == dtype:
            return self
        if FLOAT32 not in (self.dtype, dtype) and (is_bfloat16(self.dtype) or is_bfloat16(dtype)):
            return self.to(FLOAT32).to(dtype)  # so that back ends need only two casts for it
        return Expr("cast", dtype, self)

    def apply(self, op: str, *others: Expr | float) -> Expr:
        return Expr(op, self.dtype, self, *map(self.like, others))

    def compare(self, op: str, other: Expr | float) -> Expr:
        return Expr(op, BOOL, self, self.like(other))

    def select(self, chosen: Expr, other: Expr | float) -> Expr:
        return Expr("where", chosen.dtype, self, chosen, chosen.like(other))

    def reduce(self, op: str) -> Expr:
        return Expr("reduce", self.dtype, self, detail=op)

    def like(self, number: Expr | float) -> Expr:
        return number if isinstance(number, Expr) else constant(number, self.dtype)

    def __add__(self, other: Expr | float) -> Expr:
        return self.apply("add", other)

    def __sub__(self, other: Expr | float) -> Expr:
        return self.apply("subtract", other)

    def __mul__(self, other: Expr | float) -> Expr:
        return self.apply("multiply", other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return self.apply("divide", other)


def constant(number: Any, dtype: DType) -> Expr:
    return Expr("constant", dtype, detail=dtype.type(number))


def identity_element(reduction: Expr) -> Expr:
    """The value that a reduction's accumulator starts from."""
    op, dtype = reduction.detail, reduction.dtype
    if op in ("add", "multiply") or dtype == BOOL:
        return constant(op in ("multiply", "minimum"), dtype)
    if dtype.kind == "f":
        return constant(np.inf if op == "minimum" else -np.inf, dtype)
    return constant(np.iinfo(dtype).max if op == "minimum" else np.iinfo(dtype).min, dtype)


def polynomial(x: Expr, terms: Iterable[float]) -> Expr:
    """By Horner's rule. `terms` are the coefficients, the constant one first."""
    *lower, highest = terms
    total = x.like(highest)
    for term in reversed(lower):
        total = total.apply("multiply_add", x, term)
    return total


def topological_order(roots: Iterable[Expr], known: Container[Expr] = ()) -> list[Expr]:
    """All that `roots` need beyond what is `known`, each after its arguments."""
    found: dict[Expr, None] = {}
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
