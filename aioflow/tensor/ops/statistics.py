"""NumPy's everyday statistics that the standard lacks."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from aioflow.devices import CPU, Device
from aioflow.devices.dtypes import kind_of
from aioflow.devices.interface import Array, DType, Shape
from aioflow.tensor.core import checks, dtypes, shapes
from aioflow.tensor.core.op import Op
from aioflow.tensor.core.table import OPS, costing
from aioflow.tensor.core.tensor import Tensor
from aioflow.tensor.interop.from_host import as_tensor, as_tensors, call
from aioflow.tensor.ops import (
    creation,
    elementwise,
    indexing,
    manipulation,
    numpy_compat,
    reductions,
    searching,
    views,
)
from aioflow.tensor.ops.reductions import Axes

Method = Literal["linear", "lower", "higher", "midpoint", "nearest"]


def median(
    x: Tensor, /, axis: Axes = None, out: Tensor | None = None, *, keepdims: bool = False
) -> Tensor:
    """The middle element, or the mean of the middle two."""
    return _quantiles("median", x, 0.5, 1, axis, out, "linear", keepdims)


def quantile(
    x: Tensor,
    /,
    q: Any,
    axis: Axes = None,
    out: Tensor | None = None,
    *,
    method: Method = "linear",
    keepdims: bool = False,
) -> Tensor:
    """The value that a share `q` lies below, as a float. Several make a first axis."""
    return _quantiles("quantile", x, q, 1, axis, out, method, keepdims)


def percentile(
    x: Tensor,
    /,
    q: Any,
    axis: Axes = None,
    out: Tensor | None = None,
    *,
    method: Method = "linear",
    keepdims: bool = False,
) -> Tensor:
    """`quantile`, with `q` from 0 to 100."""
    return _quantiles("percentile", x, q, 100, axis, out, method, keepdims)


def average(
    x: Tensor, /, axis: int | None = None, weights: Tensor | None = None, *, keepdims: bool = False
) -> Tensor:
    """The mean, with `weights` of the shape of `x` or a vector of them along `axis`."""
    if weights is None:
        return reductions.mean(x, axis, keepdims=keepdims)
    x, weights = as_tensors("average", (x, weights))
    if axis is not None and weights.ndim == 1 and x.ndim > 1:
        weights = views.moveaxis(weights[(..., *[None] * (x.ndim - 1))], 0, axis)
    elif weights.ndim != x.ndim:
        raise ValueError(f"average: {weights.ndim}-d weights do not fit {x.ndim} dimension(s)")
    x, weights = views.broadcast_arrays(_floating(x), weights)
    return (x * weights).sum(axis, keepdims=keepdims) / weights.sum(axis, keepdims=keepdims)


def cov(x: Tensor, /, y: Tensor | None = None, rowvar: bool = True, *, ddof: float = 1) -> Tensor:
    """The covariances between the rows, or columns, of `x` and `y`, in double precision."""
    parts = as_tensors("cov", [x] if y is None else [x, y])
    if any(each.ndim > 2 for each in parts):
        raise ValueError("cov: needs vectors or matrices")
    rows = numpy_compat.vstack([each if rowvar else each.T for each in parts])
    rows = rows.astype(dtypes.promote(rows.dtype, dtypes.float64), copy=False)
    centred = rows - rows.mean(1, keepdims=True)
    count = creation.ones_like(centred[0], dtypes.int64).sum()  # the shape may depend on data
    products = centred @ (centred.conj() if rows.dtype.kind == "c" else centred).T
    covariances = products / elementwise.maximum(count - ddof, 0)
    single = covariances._spec.shape == (1, 1) or (y is None and parts[0].ndim < 2)
    return covariances[0, 0] if single else covariances


def corrcoef(x: Tensor, /, y: Tensor | None = None, rowvar: bool = True) -> Tensor:
    """The Pearson correlations that go with `cov`."""
    covariances = cov(x, y, rowvar)
    if not covariances.ndim:
        return covariances / covariances
    spreads = elementwise.sqrt(covariances.diagonal().real)
    correlations = covariances / spreads / spreads[:, None]
    return correlations if correlations.dtype.kind == "c" else correlations.clip(-1, 1)


def bincount(x: Tensor, /, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each number from 0 up occurs, or the sum of its `weights`."""
    (least,) = checks.checked("bincount", checks.whole_number("bincount", "minlength", minlength))
    return call(_BINCOUNT, x, *([] if weights is None else [weights]), least=least)


def histogram(
    x: Tensor,
    /,
    bins: Any = 10,
    range: tuple[float, float] | None = None,
    density: bool = False,
    weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The count in each bin, and the edges. `bins` is their number, or the edges in order."""
    x = numpy_compat.ravel(as_tensor("histogram", x))
    if isinstance(bins, (int, np.integer)):
        edges = _even_edges(_floating(x), int(bins), range)
    else:
        edges = as_tensors("histogram", (x, bins))[1]
    # The first and the last total are of what lies outside. The last bin includes its upper edge.
    places = searching.searchsorted(edges, x, "right") - (x == edges[-1])
    added = 1 if weights is None else numpy_compat.ravel(as_tensors("histogram", (x, weights))[1])
    dtype = added.dtype if isinstance(added, Tensor) else dtypes.int64
    totals = creation.zeros_like(numpy_compat.append(edges, 0), dtype)
    counts = searching.scatter_add(totals, places, added)[1:-1]
    return counts / (edges[1:] - edges[:-1]) / counts.sum() if density else counts, edges


def _floating(x: Tensor) -> Tensor:
    return x if kind_of(x.dtype) in "fc" else call(OPS["floating"], x)


def _even_edges(x: Tensor, bins: int, limits: tuple[float, float] | None) -> Tensor:
    if bins < 1:
        raise ValueError(f"histogram: needs at least one bin, not {bins}")
    if limits is not None and not -math.inf < limits[0] <= limits[1] < math.inf:
        raise ValueError(f"histogram: range {limits} must be finite and in order")
    _, low, high = as_tensors("histogram", (x, *(limits or (x.min(), x.max()))))
    margin = (low == high).astype(x.dtype) / 2
    low, high = low - margin, high + margin
    inner = low + creation.arange(bins, dtype=low.dtype, device=x.device) * ((high - low) / bins)
    return manipulation.concat([inner, high[None]]).astype(x.dtype, copy=False)


def _quantiles(
    name: str,
    x: Tensor,
    q: Any,
    whole: int,
    axis: Axes,
    out: Tensor | None,
    method: Method,
    keepdims: bool,
) -> Tensor:
    checks.check_choice(name, "method", method, tuple(_PLACES))
    shares = np.asarray(q, np.float64) / whole
    if shares.ndim > 1 or not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(f"{name}: q must be one or several numbers from 0 to {whole}, not {q!r}")
    params = {"axis": checks.optional_axes(name, axis), "keepdims": bool(keepdims)}
    found = call(
        _QUANTILES[name], x, shares=tuple(shares.ravel().tolist()), method=method, **params
    )
    return indexing.deliver(name, found if shares.ndim else found[0, ...], out)


def _quantiles_shape(
    shape: Shape, *, shares: tuple[float, ...], method: Method, **params: Any
) -> Shape:
    return (len(shares), *shapes.reduced_nonempty(shape, **params))


def _quantiles_dtype(x: Array, **_: Any) -> DType:
    if x.dtype.kind == "c":
        raise TypeError
    return np.result_type(x.dtype, 1.0)


def _find_quantiles(
    device: Device,
    out: Array,
    x: Array,
    *,
    shares: tuple[float, ...],
    method: Method,
    axis: Any,
    keepdims: bool,
) -> None:
    if not out.size:
        return
    xp, axes = device._xp, shapes.axes_of(axis, x.ndim)
    kept = [each for each in range(x.ndim) if each not in axes]
    rows = x.transpose((*kept, *axes)).reshape(out.size // len(shares), -1)
    ordered = xp.sort(rows.astype(out.dtype, copy=False), axis=-1)
    last = ordered[:, -1]  # NaN if the row has one
    for share, result in zip(shares, out.reshape(len(shares), -1), strict=True):
        place, part = divmod(_PLACES[method](share * (rows.shape[1] - 1)), 1)
        value = ordered[:, int(place)]
        if part:
            above = ordered[:, int(place) + 1]
            value = xp.where(value == above, value, value * (1 - part) + above * part)
        result[...] = xp.where(xp.isnan(last), last, value)


def _bincount_shape(shape: Shape, *weights: Shape, least: int) -> shapes.Unknown:
    if len(shape) != 1 or weights not in ((), (shape,)):
        raise ValueError(f"needs a vector and weights of its length, not {(shape, *weights)}")
    return shapes.Unknown(1)


def _bincount_dtype(x: Array, *weights: Array, least: int) -> DType:
    if x.dtype.kind not in "biu" or any(each.dtype.kind == "c" for each in weights):
        raise TypeError
    return dtypes.float64 if weights else dtypes.int64


def _bincount(device: Device, _: None, x: Array, *weights: Array, least: int) -> Array:
    xp, dtype = device._xp, _bincount_dtype(x, *weights, least=least)
    if x.size and int(x.min()) < 0:
        raise ValueError(f"bincount: cannot count the negative number {int(x.min())}")
    places = x.astype(np.int64, copy=False)
    if device is CPU:
        return np.bincount(places, weights[0] if weights else None, least).astype(dtype, copy=False)
    counts = xp.zeros(max(int(x.max()) + 1 if x.size else 0, least), dtype)
    added = weights[0].astype(dtype) if weights else xp.ones(x.shape, dtype)
    device._scatter_add(counts, (places,), added)
    return counts


# Where each method looks, for a quantile that falls between two elements.
_PLACES: dict[str, Callable[[float], float]] = {
    "linear": float,
    "lower": math.floor,
    "higher": math.ceil,
    "midpoint": lambda place: (math.floor(place) + math.ceil(place)) / 2,
    "nearest": round,
}
_QUANTILES = {
    name: Op(name, _quantiles_shape, _quantiles_dtype, _find_quantiles, cost=costing(16))
    for name in ("median", "percentile", "quantile")
}
# One large number among a few makes a long result, so it never runs in the caller.
_BINCOUNT = Op(
    "bincount", _bincount_shape, _bincount_dtype, _bincount, False, cost=lambda *_: sys.maxsize
)
