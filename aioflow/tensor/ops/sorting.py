"""Sorting, the greatest few, and distinct values. NaN sorts after every number."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from aioflow.devices import Device
from aioflow.devices.interface import Array, Shape
from aioflow.tensor.core import checks, dtypes, shapes
from aioflow.tensor.core.op import Op
from aioflow.tensor.core.table import costing, positions_dtype, routine, same_dtype
from aioflow.tensor.core.tensor import Tensor
from aioflow.tensor.interop.from_host import TensorLike, as_tensor, call
from aioflow.tensor.ops import searching, views


class TopKResult(NamedTuple):
    values: Tensor
    indices: Tensor


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def sort(
    x: Tensor,
    /,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool = True,
) -> Tensor:
    """A sorted copy; with `axis=None`, of `x` flattened. NumPy's `kind` changes nothing."""
    return _ordered(_SORT, x, axis, kind, descending, stable)


def argsort(
    x: Tensor,
    /,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool = True,
) -> Tensor:
    """The positions that would sort `x`. With `stable`, equal elements keep their order."""
    return _ordered(_ARGSORT, x, axis, kind, descending, stable)


def topk(x: Tensor, /, k: int, axis: int = -1, *, largest: bool = True) -> TopKResult:
    """The `k` greatest or least along `axis`, best first. Equal ones keep their order."""
    x = as_tensor("topk", x)
    k, axis = checks.whole_numbers("topk", "k and axis", (k, axis))
    if k < 0:
        raise ValueError(f"topk: k must be 0 or more, not {k}")
    indices = call(_TOPK, x, axis=axis, k=k, descending=bool(largest))
    return TopKResult(searching.take_along_axis(x, indices, axis), indices)


def unique_values(x: Tensor, /) -> Tensor:
    """The distinct values, sorted. Every NaN is distinct."""
    ordered = sort(x, None, stable=False)
    return ordered[call(_STARTS, ordered, equal_nan=False)]


def unique_counts(x: Tensor, /) -> UniqueCountsResult:
    """`unique_values`, and how often each occurs."""
    ordered = sort(x, None, stable=False)
    starts = call(_STARTS, ordered, equal_nan=False)
    return UniqueCountsResult(ordered[starts], call(_COUNTS, starts))


def unique_inverse(x: Tensor, /) -> UniqueInverseResult:
    """`unique_values`, and where in those each element of `x` is."""
    return UniqueInverseResult(*_unique(x, False, True, False, equal_nan=False))


def unique_all(x: Tensor, /) -> UniqueAllResult:
    """`unique_inverse` and `unique_counts`, with each value's first position in `x` flattened."""
    return UniqueAllResult(*_unique(x, True, True, True, equal_nan=False))


def unique(
    x: Tensor,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Any:
    """NumPy's form: the distinct values, or a tuple of them and whatever else is asked for."""
    found = _unique(x, return_index, return_inverse, return_counts, equal_nan=bool(equal_nan))
    return tuple(found) if found[1:] else found[0]


def _unique(x: Tensor, first: bool, inverse: bool, counts: bool, equal_nan: bool) -> list[Tensor]:
    x = as_tensor("unique", x)
    flat = views.reshape(x, -1)
    order = argsort(flat, stable=first)
    ordered = flat[order]
    starts = call(_STARTS, ordered, equal_nan=equal_nan)
    return [
        ordered[starts],
        *([order[starts]] if first else []),
        *([call(_INVERSE, x, order, starts)] if inverse else []),
        *([call(_COUNTS, starts)] if counts else []),
    ]


def _ordered(
    op: Op, x: TensorLike, axis: int | None, kind: str | None, descending: bool, stable: bool
) -> Tensor:
    checks.check_choice(
        op.name, "kind", kind, (None, "quicksort", "mergesort", "heapsort", "stable")
    )
    if axis is None:
        x, axis = views.reshape(as_tensor(op.name, x), -1), 0
    axis = checks.whole_number(op.name, "axis", axis)
    return call(op, x, axis=axis, descending=bool(descending), stable=bool(stable))


def _sorted_rows(xp: Any, x: Array, *, descending: bool, stable: bool) -> Array:
    # Only a zero's sign can show the order of equal values, and an unstable sort is far faster.
    stable = stable and x.dtype.kind in "fc"
    if stable and xp is np and x.dtype.kind == "f":
        stable = np.signbit(x[x == 0]).any()
    step = -1 if descending else 1
    return xp.sort(x[..., ::step], axis=-1, kind="stable" if stable else None)[..., ::step]


def _order_of_rows(xp: Any, x: Array, *, descending: bool, stable: bool = True) -> Array:
    kind = "stable" if stable else None
    if not descending:
        return xp.argsort(x, axis=-1, kind=kind)
    return x.shape[-1] - 1 - xp.argsort(x[..., ::-1], axis=-1, kind=kind)[..., ::-1]


def _best_of_rows(xp: Any, x: Array, *, k: int, descending: bool) -> Array:
    length = x.shape[-1]
    if xp is np and 4 * k < length:  # sort only those that make the cut, unless some tie for it
        rank = length - k if descending else k - 1
        cut = np.partition(x, rank)[..., rank, None]
        places = np.flatnonzero(~(x < cut if descending else x > cut))
        if places.size * length == x.size * k:
            places = (places % length).reshape(*x.shape[:-1], k)
            order = _order_of_rows(np, np.take_along_axis(x, places, -1), descending=descending)
            return np.take_along_axis(places, order, -1)
    return _order_of_rows(xp, x, descending=descending)[..., :k]


def _by_rows(name: str, shape: Any, dtype: Any, rows: Callable[..., Array]) -> Op:
    def compute(device: Device, out: Array, x: Array, *, axis: int, **params: Any) -> None:
        def block(x: Array, out: Array) -> None:
            out.swapaxes(axis, -1)[...] = rows(device._xp, x.swapaxes(axis, -1), **params)

        if out.size:
            device._map_blocks(block, x, out, (axis % x.ndim,))

    return Op(name, shape, dtype, compute, cost=costing(16))


def _topk_shape(shape: Shape, *, axis: int, k: int, **_: Any) -> Shape:
    if k > shape[shapes.one_axis(axis, len(shape))]:
        raise ValueError(f"shape {shape} has fewer than {k} along axis {axis}")
    return shapes.with_length(shape, axis, k)


def _run_starts(device: Device, out: Array, ordered: Array, *, equal_nan: bool) -> None:
    out[:1] = True
    out[1:] = ordered[1:] != ordered[:-1]
    if equal_nan:
        out[1:] &= ordered[:-1] == ordered[:-1]


def _run_lengths(xp: Any, starts: Array) -> Array:
    (places,) = starts.nonzero()
    counts = starts.size - places
    counts[:-1] = places[1:] - places[:-1]
    return counts


def _inverse(device: Device, out: Array, _: Array, order: Array, starts: Array) -> None:
    if out.size:
        # NumPy would keep the GIL if `cumsum` had to cast.
        out.reshape(-1)[order] = starts.astype(out.dtype).cumsum(axis=0) - 1


_SORT = _by_rows("sort", shapes.unchanged, same_dtype, _sorted_rows)
_ARGSORT = _by_rows("argsort", shapes.unchanged, positions_dtype, _order_of_rows)
_TOPK = _by_rows("topk", _topk_shape, positions_dtype, _best_of_rows)
_STARTS = Op("unique", shapes.unchanged, lambda *_, **params: dtypes.bool, _run_starts)
_COUNTS = routine("unique", lambda _: shapes.Unknown(1), positions_dtype, _run_lengths)
_INVERSE = Op("unique", shapes.unchanged, positions_dtype, _inverse)
