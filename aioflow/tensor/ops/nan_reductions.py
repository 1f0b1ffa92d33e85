"""Reductions that leave out NaN, and the elements at which `where` is false."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from aioflow.devices.dtypes import kind_of
from aioflow.tensor.core import dtypes
from aioflow.tensor.core.table import OPS
from aioflow.tensor.core.tensor import Tensor
from aioflow.tensor.interop.from_host import TensorLike, as_tensor, as_tensors, call
from aioflow.tensor.ops import creation, elementwise, indexing, reductions
from aioflow.tensor.ops.reductions import Axes


def nansum(
    x: Tensor,
    /,
    axis: Axes = None,
    dtype: Any = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    initial: complex | None = None,
    where: TensorLike = True,
) -> Tensor:
    """`sum`, leaving out NaN."""
    x = as_tensor("nansum", x)
    if where is not True or kind_of(x.dtype) in "fc":
        x = elementwise.where(_counted("nansum", x, where), x, x.dtype.type(0).item())
    total = x.sum(axis, dtype, keepdims=keepdims)
    if initial is not None:
        total = total + total.dtype.type(initial).item()
    return indexing.deliver("nansum", total, out)


def nanmean(
    x: Tensor,
    /,
    axis: Axes = None,
    dtype: Any = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    *,
    where: TensorLike = True,
) -> Tensor:
    """`mean`, leaving out NaN."""
    x = _widened("nanmean", x, dtype)
    found = _average(x, _counted("nanmean", x, where), axis, keepdims)
    return indexing.deliver("nanmean", found, out, dtype)


def nanvar(
    x: Tensor,
    /,
    axis: Axes = None,
    dtype: Any = None,
    out: Tensor | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: TensorLike = True,
    mean: TensorLike | None = None,
    correction: float = 0,
) -> Tensor:
    """`var`, leaving out NaN. A `mean` found before, with `keepdims`, is not computed again."""
    ddof = reductions.lost_degrees(correction, ddof)
    found = _variance("nanvar", x, axis, dtype, ddof, keepdims, where, mean)
    return indexing.deliver("nanvar", found, out, dtype)


def nanstd(
    x: Tensor,
    /,
    axis: Axes = None,
    dtype: Any = None,
    out: Tensor | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: TensorLike = True,
    mean: TensorLike | None = None,
    correction: float = 0,
) -> Tensor:
    """The square root of `nanvar`."""
    ddof = reductions.lost_degrees(correction, ddof)
    found = _variance("nanstd", x, axis, dtype, ddof, keepdims, where, mean)
    return indexing.deliver("nanstd", elementwise.sqrt(found), out, dtype)


def nanmax(
    x: Tensor,
    /,
    axis: Axes = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    initial: float | None = None,
    where: TensorLike = True,
) -> Tensor:
    """`max`, leaving out NaN unless there is nothing else. `where` needs an `initial`."""
    found = _extreme("nanmax", reductions.max, -math.inf, x, axis, keepdims, initial, where)
    return indexing.deliver("nanmax", found, out)


def nanmin(
    x: Tensor,
    /,
    axis: Axes = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    initial: float | None = None,
    where: TensorLike = True,
) -> Tensor:
    """`min`, leaving out NaN unless there is nothing else. `where` needs an `initial`."""
    found = _extreme("nanmin", reductions.min, math.inf, x, axis, keepdims, initial, where)
    return indexing.deliver("nanmin", found, out)


def _counted(name: str, x: Tensor, where: TensorLike) -> Tensor:
    """Which elements of `x` take part."""
    if where is True:
        return x == x
    mask = as_tensors(name, (x, where))[1]
    if mask.dtype != dtypes.bool:
        raise TypeError(f"{name}: where must be booleans, not {mask.dtype}")
    counted = x == x
    return indexing.deliver(name, counted & mask, counted)  # so that `where` cannot enlarge `x`


def _widened(name: str, x: Tensor, dtype: Any) -> Tensor:
    """`x` as floats that are at least as precise as `dtype`."""
    x = as_tensor(name, x)
    wanted = None if dtype is None else dtypes.supported(name, dtype)
    if kind_of(x.dtype) not in "fc":
        return call(OPS["floating"], x)
    if wanted is not None and kind_of(wanted) not in "fc":
        raise TypeError(f"{name}: dtype must be a float for {x.dtype} data, not {wanted}")
    return x if wanted is None else x.astype(dtypes.promote(x.dtype, wanted), copy=False)


def _average(x: Tensor, counted: Tensor, axis: Axes, keepdims: bool, ddof: float = 0) -> Tensor:
    count = counted.sum(axis, keepdims=keepdims) - ddof
    terms = elementwise.where(counted, x, 0)
    total = terms.sum(axis, dtypes.promote(x.dtype, dtypes.float32), keepdims=keepdims)
    return (total / elementwise.where(count > 0, count, math.nan)).astype(x.dtype, copy=False)


def _variance(
    name: str,
    x: Tensor,
    axis: Axes,
    dtype: Any,
    ddof: float,
    keepdims: bool,
    where: TensorLike,
    mean: TensorLike | None,
) -> Tensor:
    x = _widened(name, x, dtype)
    counted = _counted(name, x, where)
    if mean is None:
        mean = _average(x, counted, axis, True)
    distances = abs((x - mean).astype(x.dtype, copy=False))
    return _average(distances * distances, counted, axis, keepdims, ddof)


def _extreme(
    name: str,
    reduce: Callable[..., Tensor],
    worst: float,
    x: Tensor,
    axis: Axes,
    keepdims: bool,
    initial: float | None,
    where: TensorLike,
) -> Tensor:
    x = as_tensor(name, x)
    if initial is not None and not math.isnan(initial):
        start = x.dtype.type(initial).item()
        terms = elementwise.where(_counted(name, x, where), x, start)
        if x._spec.size == 0:  # there is no extreme of nothing, but there is a sum
            return creation.full_like(terms.sum(axis, x.dtype, keepdims=keepdims), start)
        better = elementwise.maximum if worst < 0 else elementwise.minimum
        return better(reduce(terms, axis, keepdims=keepdims), start)
    if where is not True and initial is None:
        raise ValueError(f"{name}: where needs an initial value too")
    if kind_of(x.dtype) not in "fc":
        return reduce(x, axis, keepdims=keepdims)
    counted = _counted(name, x, where)
    found = reduce(elementwise.where(counted, x, worst), axis, keepdims=keepdims)
    return elementwise.where(counted.any(axis, keepdims=keepdims), found, math.nan)
