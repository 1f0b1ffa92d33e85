"""The public face of the table's elementwise ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar, overload

import numpy as np

from aioflow.tensor.core import checks
from aioflow.tensor.core.table import OPS
from aioflow.tensor.core.tensor import Tensor, apply
from aioflow.tensor.interop.from_host import TensorLike, as_array, as_tensor, call
from aioflow.tensor.ops import indexing, searching

Function = TypeVar("Function", bound=Callable[..., Tensor])


class Unary(Protocol):
    def __call__(self, x: TensorLike, /, *, out: Tensor | None = None) -> Tensor: ...


class Binary(Protocol):
    def __call__(
        self, x1: TensorLike, x2: TensorLike, /, *, out: Tensor | None = None
    ) -> Tensor: ...


def _unary(name: str, summary: str) -> Unary:
    op = OPS[name]

    def function(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
        if out is not None:
            return indexing.apply_into(op, (as_array(x),), out)
        return apply(op, (x if type(x) is Tensor else as_array(x),))

    return _named(function, name, f"{summary} of each element.")


def _binary(name: str, summary: str) -> Binary:
    op = OPS[name]

    def function(x1: TensorLike, x2: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
        if out is not None:
            return indexing.apply_into(op, (x1, x2), out)
        return apply(op, (x1, x2))

    return _named(function, name, f"{summary}, element by element, with broadcasting.")


def _named(function: Function, name: str, doc: str) -> Function:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


@overload
def where(condition: Tensor, /) -> tuple[Tensor, ...]: ...
@overload
def where(condition: TensorLike, x1: TensorLike, x2: TensorLike, /) -> Tensor: ...
def where(
    condition: Any, x1: TensorLike | None = None, x2: TensorLike | None = None, /
) -> Tensor | tuple[Tensor, ...]:
    """`x1` where `condition` holds and `x2` elsewhere, with broadcasting. Alone, its `nonzero`."""
    if x1 is None and x2 is None:
        return searching.nonzero(condition)
    return apply(OPS["where"], (as_array(condition), x1, x2))


def clip(x: TensorLike, /, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """`x` limited to the range from `min` to `max`; None leaves that side open."""
    x = as_tensor("clip", x)
    dtype = x._spec.dtype
    if dtype is not None and dtype.kind in "iu":  # as NumPy, ignore the unreachable
        min = None if type(min) is int and min < np.iinfo(dtype).min else min
        max = None if type(max) is int and max > np.iinfo(dtype).max else max
    if min is not None and max is not None:
        return apply(OPS["clip"], (x, min, max))
    if min is not None:
        return maximum(x, min)
    return apply(OPS["copy"], (x,)) if max is None else minimum(x, max)


def round(x: TensorLike, /, decimals: int = 0) -> Tensor:
    """Each element rounded to a whole number, or to `decimals` places; ties go to even."""
    decimals = checks.whole_number("round", "decimals", decimals)
    if not decimals:
        return call(OPS["round"], x)
    return call(OPS["round_to"], x, decimals=decimals)


abs = _unary("abs", "The absolute value")
acos = _unary("acos", "The inverse cosine")
acosh = _unary("acosh", "The inverse hyperbolic cosine")
asin = _unary("asin", "The inverse sine")
asinh = _unary("asinh", "The inverse hyperbolic sine")
atan = _unary("atan", "The inverse tangent")
atanh = _unary("atanh", "The inverse hyperbolic tangent")
bitwise_invert = _unary("bitwise_invert", "The bitwise complement")
ceil = _unary("ceil", "The ceiling")
conj = _unary("conj", "The complex conjugate")
cos = _unary("cos", "The cosine")
cosh = _unary("cosh", "The hyperbolic cosine")
exp = _unary("exp", "The exponential")
expm1 = _unary("expm1", "`exp(x) - 1`, exact near zero,")
floor = _unary("floor", "The floor")
imag = _unary("imag", "The imaginary part")
isfinite = _unary("isfinite", "A test for finiteness")
isinf = _unary("isinf", "A test for infinity")
isnan = _unary("isnan", "A test for NaN")
log = _unary("log", "The natural logarithm")
log10 = _unary("log10", "The base-10 logarithm")
log1p = _unary("log1p", "`log(1 + x)`, exact near zero,")
log2 = _unary("log2", "The base-2 logarithm")
logical_not = _unary("logical_not", "The logical negation")
negative = _unary("negative", "The negation")
positive = _unary("positive", "A copy")
real = _unary("real", "The real part")
reciprocal = _unary("reciprocal", "The reciprocal")
sign = _unary("sign", "The sign")
signbit = _unary("signbit", "The sign bit")
sin = _unary("sin", "The sine")
sinh = _unary("sinh", "The hyperbolic sine")
sqrt = _unary("sqrt", "The square root")
square = _unary("square", "The square")
tan = _unary("tan", "The tangent")
tanh = _unary("tanh", "The hyperbolic tangent")
trunc = _unary("trunc", "The whole part")

add = _binary("add", "`x1 + x2`")
atan2 = _binary("atan2", "The angle of the point (`x2`, `x1`)")
bitwise_and = _binary("bitwise_and", "`x1 & x2`")
bitwise_left_shift = _binary("bitwise_left_shift", "`x1 << x2`")
bitwise_or = _binary("bitwise_or", "`x1 | x2`")
bitwise_right_shift = _binary("bitwise_right_shift", "`x1 >> x2`")
bitwise_xor = _binary("bitwise_xor", "`x1 ^ x2`")
copysign = _binary("copysign", "`x1` with the sign of `x2`")
divide = _binary("divide", "`x1 / x2`")
equal = _binary("equal", "`x1 == x2`")
floor_divide = _binary("floor_divide", "`x1 // x2`")
greater = _binary("greater", "`x1 > x2`")
greater_equal = _binary("greater_equal", "`x1 >= x2`")
hypot = _binary("hypot", "`sqrt(x1**2 + x2**2)`")
less = _binary("less", "`x1 < x2`")
less_equal = _binary("less_equal", "`x1 <= x2`")
logaddexp = _binary("logaddexp", "`log(exp(x1) + exp(x2))`")
logical_and = _binary("logical_and", "Whether both are true")
logical_or = _binary("logical_or", "Whether either is true")
logical_xor = _binary("logical_xor", "Whether exactly one is true")
maximum = _binary("maximum", "The greater of the two")
minimum = _binary("minimum", "The lesser of the two")
multiply = _binary("multiply", "`x1 * x2`")
nextafter = _binary("nextafter", "The next float after `x1` towards `x2`")
not_equal = _binary("not_equal", "`x1 != x2`")
pow = _binary("pow", "`x1 ** x2`")
remainder = _binary("remainder", "`x1 % x2`")
subtract = _binary("subtract", "`x1 - x2`")
