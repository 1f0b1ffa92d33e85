"""Finding positions, and reading or adding at them."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from aioflow.devices.dtypes import kind_of
from aioflow.devices.interface import Array, DType, Shape
from aioflow.tensor.core import checks, dtypes, layout, shapes
from aioflow.tensor.core.shapes import blaming
from aioflow.tensor.core.table import costing, positions_dtype, routine
from aioflow.tensor.core.tensor import Tensor
from aioflow.tensor.interop.from_host import TensorLike, as_tensor, call
from aioflow.tensor.ops import indexing, views


def take(x: Tensor, /, indices: Any, axis: int | None = None) -> Tensor:
    """The entries of `x` at `indices` along `axis`; with no axis, of `x` flattened."""
    x = as_tensor("take", x)
    if axis is None:
        x, axis = x if x._spec.ndim == 1 else views.reshape(x, -1), 0
    if type(axis) is int and axis == 0 and x._spec.ndim and indexing.are_positions(indices):
        return indexing.get(x, indices)
    return x[indexing.key_along("take", x, indices, axis)]


def scatter_add(x: Tensor, indices: Any, values: TensorLike, /, axis: int = 0) -> Tensor:
    """A copy of `x` with `values` added to the entries that `take(x, indices, axis)` would read.

    A position that repeats is added to each time. `np.add.at(x, key, values)` works in place.
    """
    total = as_tensor("scatter_add", x).__copy__()
    key = indexing.key_along("scatter_add", total, indices, axis)
    indexing.add_at(total, key, values, "scatter_add")
    return total


def take_along_axis(x: Tensor, indices: TensorLike, /, axis: int = -1) -> Tensor:
    """From each line of `x` along `axis`, the entries that the same line of `indices` names."""
    x, axis = (
        as_tensor("take_along_axis", x),
        checks.whole_number("take_along_axis", "axis", axis),
    )
    if not isinstance(indices, Tensor) and x._spec.shape is not None:  # CuPy would wrap around
        indices = np.asarray(indices)
        with blaming("take_along_axis"):
            length = x.shape[shapes.one_axis(axis, x.ndim)]
            for extreme in (indices.min(), indices.max()) if indices.size else ():
                layout.check_in_bounds(extreme, axis, length)
    return call(_TAKE_ALONG, x, indices, axis=axis)


def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """The positions of the elements that are not zero, as one tensor for each axis."""
    x = as_tensor("nonzero", x)
    if x.ndim == 0:
        raise ValueError("nonzero: needs at least 1 dimension")
    flat = call(_NONZERO, x)
    if x.ndim == 1:
        return (flat,)
    return tuple(call(_COORDINATE, flat, x, axis=axis) for axis in range(x.ndim))


def searchsorted(
    x1: Tensor,
    x2: TensorLike,
    /,
    side: Literal["left", "right"] = "left",
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each of `x2` would go in the vector `x1`, which is sorted or which `sorter` sorts."""
    checks.check_choice("searchsorted", "side", side, ("left", "right"))
    x1 = as_tensor("searchsorted", x1)
    if type(x2) in (int, float) and x1._spec.dtype is not None and kind_of(x1.dtype) == "f":
        x2 = np.asarray(x2, x1.dtype)
    return call(_SEARCH, x1, x2, *([] if sorter is None else [sorter]), side=side)


def isin(x1: TensorLike, x2: TensorLike, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` is among those of `x2`, or with `invert` is not."""
    return call(_ISIN, x1, x2, invert=bool(invert))


def _taken_shape(shape: Shape, indices: Shape, *, axis: int) -> Shape:
    if len(shape) != len(indices):
        raise ValueError(f"indices of shape {indices} need as many axes as shape {shape}")
    try:
        return shapes.broadcast(shapes.with_length(shape, axis, 1), indices)
    except ValueError:
        shapes.one_axis(axis, len(shape))
        raise IndexError(f"shapes {shape} and {indices} do not broadcast off axis {axis}") from None


def _taken_dtype(x: Array, indices: Array, *, axis: int) -> Any:
    if indices.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, not {indices.dtype}")
    return x.dtype


def _coordinate(xp: Any, flat: Array, x: Array, *, axis: int) -> Array:
    return flat // layout.contiguous(x.shape).strides[axis] % (x.shape[axis] or 1)


def _searched_shape(ordered: Shape, values: Shape, *sorter: Shape, side: str) -> Shape:
    if len(ordered) != 1:
        raise ValueError(f"searches a vector, not shape {ordered}")
    if sorter and sorter[0] != ordered:
        raise ValueError(f"sorter has shape {sorter[0]}, not {ordered}")
    return values


def _searched_dtype(ordered: Array, values: Array, *sorter: Array, side: str) -> DType:
    if sorter and sorter[0].dtype.kind not in "iu":
        raise TypeError
    return dtypes.int64


def _search(xp: Any, ordered: Array, values: Array, *sorter: Array, side: str) -> Array:
    return xp.searchsorted(ordered[sorter] if sorter else ordered, values, side=side)


_TAKE_ALONG = routine(
    "take_along_axis",
    _taken_shape,
    _taken_dtype,
    lambda xp, x, indices, axis: xp.take_along_axis(x, indices, axis),
    takes_bfloat16=True,
)
_NONZERO = routine(
    "nonzero",
    lambda _: shapes.Unknown(1),
    positions_dtype,
    # NumPy counts them under the GIL, which is brief only for booleans.
    lambda xp, x: x.astype(bool, copy=False).reshape(-1).nonzero()[0],
)
_COORDINATE = routine("nonzero", lambda flat, x, axis: flat, positions_dtype, _coordinate)
_SEARCH = routine("searchsorted", _searched_shape, _searched_dtype, _search, costing(8))
_ISIN = routine(
    "isin",
    shapes.unchanged,
    lambda *_, invert: dtypes.bool,
    lambda xp, x1, x2, invert: xp.isin(x1, x2, invert=invert),
    costing(16),
)
