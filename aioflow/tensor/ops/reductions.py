"""The public face of the table's reductions. `axis=None` reduces over every axis."""

from __future__ import annotations

import operator
from typing import Any

from aioflow.tensor.core import dtypes
from aioflow.tensor.core.tensor import Tensor
from aioflow.tensor.interop.from_host import as_tensor, call_reduction
from aioflow.tensor.ops import creation

Axes = int | tuple[int, ...] | None


def sum(x: Tensor, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The sum. Booleans and small integers are added as 64-bit ones unless `dtype` is given."""
    return call_reduction(
        "sum", x, axis, keepdims, None if dtype is None else _accumulator("sum", dtype)
    )


def prod(x: Tensor, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The product, in the same dtype as `sum` would use."""
    return call_reduction(
        "prod", x, axis, keepdims, None if dtype is None else _accumulator("prod", dtype)
    )


def mean(x: Tensor, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The arithmetic mean, of `x` cast to `dtype` if that is given."""
    if dtype is None:
        return call_reduction("mean", x, axis, keepdims)
    found = call_reduction("mean", creation.astype(x, dtype, copy=False), axis, keepdims)
    return creation.astype(found, dtype, copy=False)


def var(
    x: Tensor,
    /,
    axis: Axes = None,
    dtype: Any = None,
    *,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Tensor:
    """The variance, dividing by the count less `correction`, which NumPy calls `ddof`."""
    return _spread("var", x, axis, dtype, keepdims, lost_degrees(correction, ddof))


def std(
    x: Tensor,
    /,
    axis: Axes = None,
    dtype: Any = None,
    *,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Tensor:
    """The square root of `var`."""
    return _spread("std", x, axis, dtype, keepdims, lost_degrees(correction, ddof))


def max(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The greatest element; NaN if there is one."""
    return call_reduction("max", x, axis, keepdims)


def min(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The least element; NaN if there is one."""
    return call_reduction("min", x, axis, keepdims)


def argmax(x: Tensor, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first greatest element; with no axis, in `x` flattened."""
    return call_reduction("argmax", x, None if axis is None else operator.index(axis), keepdims)


def argmin(x: Tensor, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first least element; with no axis, in `x` flattened."""
    return call_reduction("argmin", x, None if axis is None else operator.index(axis), keepdims)


def all(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element is true."""
    return call_reduction("all", x, axis, keepdims)


def any(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether any element is true."""
    return call_reduction("any", x, axis, keepdims)


def count_nonzero(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    x = as_tensor("count_nonzero", x)
    return sum(creation.astype(x, dtypes.bool, copy=False), axis, keepdims=keepdims)


def lost_degrees(correction: float, ddof: float) -> float:
    if correction and ddof:
        raise ValueError("correction and ddof are two names for one thing; give only one")
    return float(correction or ddof)


def _spread(name: str, x: Tensor, axis: Axes, dtype: Any, keepdims: bool, ddof: float) -> Tensor:
    if dtype is None:
        return call_reduction(name, x, axis, keepdims, {"ddof": ddof})
    x, wanted = as_tensor(name, x), dtypes.supported(name, dtype)
    wide = creation.astype(x, dtypes.promote(x.dtype, wanted), copy=False)
    return creation.astype(
        call_reduction(name, wide, axis, keepdims, {"ddof": ddof}), wanted, copy=False
    )


def _accumulator(name: str, dtype: Any) -> dict[str, Any]:
    return {"dtype": dtypes.supported(name, dtype)}
