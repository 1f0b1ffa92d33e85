"""`exp`, `log` and `tanh` in plain arithmetic, since LLVM has no vector forms of them.

Each reduces its argument to a short interval, where a Taylor series is within a few roundings.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from aioflow.graphs.codegen.expressions import FLOAT32, Expr, polynomial

# The first part has so few bits that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4


def _exp(x: Expr) -> Expr:
    limits = np.finfo(x.dtype)
    vanishes = x.compare("less", math.log(limits.smallest_subnormal) - math.log(2))
    # Working out a zero would go through subnormal numbers, which some processors are slow at.
    x = _at_most(vanishes.select(x.like(0), x), math.log(limits.max) + 1)
    exponent, excess = _split(x)
    half = exponent.apply("shift_right", 1)  # 2**exponent alone could overflow
    result = (excess + 1) * _two_to(half, x) * _two_to(exponent - half, x)
    return vanishes.select(x.like(0), result)


def _tanh(x: Expr) -> Expr:
    exponent, excess = _split(_at_most(x.apply("abs"), 20) * 2)
    scale = _two_to(exponent, x)
    grown = excess.apply("multiply_add", scale, scale - 1)  # exp(2 |x|) - 1, exact near zero
    return (grown / (grown + 2)).apply("copysign", x)


def _log(x: Expr) -> Expr:
    limits = np.finfo(x.dtype)
    subnormal = x.compare("less", float(limits.smallest_normal))
    bits = _bits(subnormal.select(x * 2.0**limits.nmant, x))
    exponent = (bits - _bits(x.like(math.sqrt(0.5)))).apply("shift_right", limits.nmant)
    near_one = Expr("bits", x.dtype, bits - exponent.apply("shift_left", limits.nmant))
    twos = subnormal.select(exponent - limits.nmant, exponent).to(x.dtype)
    ratio = (near_one - 1) / (near_one + 1)
    terms = [2 / (2 * n + 1) for n in range(5 if x.dtype == FLOAT32 else 11)]
    small = ratio.apply("multiply_add", polynomial(ratio * ratio, terms), twos * _LN2_LOW)
    result = x.compare("less", math.inf).select(twos.apply("multiply_add", _LN2_HIGH, small), x)
    outside = x.compare("equal", 0).select(x.like(-math.inf), math.nan)
    return x.compare("greater", 0).select(result, outside)


def _split(x: Expr) -> tuple[Expr, Expr]:
    """An integer `n` and a small `excess` with `exp(x) = 2**n * (1 + excess)`."""
    rounder = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)  # the sum has no fraction bits
    rounded = x.apply("multiply_add", 1 / math.log(2), rounder)
    whole = rounded - rounder
    rest = whole.apply("multiply_add", -_LN2_LOW, whole.apply("multiply_add", -_LN2_HIGH, x))
    terms = [1 / math.factorial(n) for n in range(1, 8 if x.dtype == FLOAT32 else 14)]
    return _bits(rounded) - _bits(rounder), rest * polynomial(rest, terms)


def _two_to(exponent: Expr, like: Expr) -> Expr:
    limits = np.finfo(like.dtype)
    biased = exponent + (limits.maxexp - 1)
    return Expr("bits", like.dtype, biased.apply("shift_left", limits.nmant))


def _bits(x: Expr) -> Expr:
    return Expr("bits", np.dtype(f"i{x.dtype.itemsize}"), x)


def _at_most(x: Expr, limit: float) -> Expr:
    """`min(x, limit)`, which keeps NaN."""
    return x.compare("greater", limit).select(x.like(limit), x)


FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {"exp": _exp, "log": _log, "tanh": _tanh}
