"""NumPy's everyday functions that the standard lacks, each in terms of those that it has."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from aioflow.tensor import (
    arranging,
    combining,
    creation,
    dispatch,
    elementwise,
    reductions,
    searching,
    shapes,
    views,
)
from aioflow.tensor.creation import DeviceLike
from aioflow.tensor.operands import TensorLike, as_tensors
from aioflow.tensor.ops import blaming
from aioflow.tensor.table import OPS
from aioflow.tensor.tensor import Tensor


def array(
    obj: Any, /, dtype: Any = None, *, device: DeviceLike = None, copy: bool | None = True
) -> Tensor:
    """`asarray`, but a copy unless told otherwise."""
    return creation.asarray(obj, dtype, device=device, copy=copy)


def copy(x: Tensor, /) -> Tensor:
    """A copy of `x` that shares no memory with it."""
    return dispatch.as_tensor("copy", x).__copy__()


def identity(n: int, /, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
    """The square `eye`."""
    return creation.eye(n, dtype=dtype, device=device)


def ravel(x: Tensor, /) -> Tensor:
    """`x` with one axis; a view where its strides allow one."""
    return views.reshape(x, -1)


def transpose(x: Tensor, /, axes: Sequence[int] | None = None) -> Tensor:
    """`permute_dims`; with no axes, reverses them."""
    return dispatch.as_tensor("transpose", x).T if axes is None else views.permute_dims(x, axes)


def vstack(arrays: Iterable[Tensor], /) -> Tensor:
    """The tensors one below another, with a vector as a row."""
    return combining.concat([_with_axes(x, 2) for x in as_tensors("vstack", arrays)])


def hstack(arrays: Iterable[Tensor], /) -> Tensor:
    """Vectors end to end, or other tensors joined along their second axis."""
    parts = [_with_axes(x, 1) for x in as_tensors("hstack", arrays)]
    return combining.concat(parts, int(any(x.ndim > 1 for x in parts)))


def split(x: Tensor, indices_or_sections: int | Sequence[int], /, axis: int = 0) -> list[Tensor]:
    """Views of this many equal parts of `x`, which takes its shape, or cut at these positions."""
    x = dispatch.as_tensor("split", x)
    cuts = shapes.whole_numbers("split", "indices_or_sections", indices_or_sections)
    if not isinstance(indices_or_sections, Iterable):
        with blaming("split"):
            (count,), length = cuts, x.shape[shapes.one_axis(axis, x.ndim)]
        if count < 1 or length % count:
            raise ValueError(f"split: a length of {length} does not make {count} equal parts")
        cuts = tuple(length // count * part for part in range(1, count))
    bounds = itertools.pairwise((None, *cuts, None))
    return [views.sliced("split", x, axis, slice(*pair)) for pair in bounds]


def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The product of each element of `x1` with each of `x2`, as a matrix."""
    left, right = map(ravel, as_tensors("outer", (x1, x2)))
    return left[:, None] * right


def diag(x: Tensor, /, k: int = 0) -> Tensor:
    """The `k`th diagonal of a matrix, or the matrix that has a vector as that diagonal."""
    x, k = dispatch.as_tensor("diag", x), shapes.whole_number("diag", "k", k)
    if x.ndim not in (1, 2):
        raise ValueError(f"diag: needs 1 or 2 dimensions, not {x.ndim}")
    if x.ndim == 2:
        return views.diagonal(x, k)
    rows, _ = views.broadcast_arrays(x, x[:, None])
    above, below = max(k, 0), max(-k, 0)
    return arranging.pad(arranging.tril(arranging.triu(rows)), ((below, above), (above, below)))


def trace(
    x: Tensor, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None
) -> Tensor:
    """The sum of a `diagonal`."""
    return reductions.sum(views.diagonal(x, offset, axis1, axis2), -1, dtype)


def flatnonzero(x: Tensor, /) -> Tensor:
    """The positions in `x` flattened of the elements that are not zero."""
    return searching.nonzero(ravel(x))[0]


def isclose(
    x1: TensorLike,
    x2: TensorLike,
    /,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> Tensor:
    """Whether `abs(x1 - x2) <= atol + rtol * abs(x2)`, element by element."""
    params = {"rtol": float(rtol), "atol": float(atol), "equal_nan": bool(equal_nan)}
    return dispatch.apply(OPS["isclose"], as_tensors("isclose", (x1, x2)), params)


def allclose(
    x1: TensorLike,
    x2: TensorLike,
    /,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> Tensor:
    """Whether `isclose` holds everywhere, as a tensor: await it, or block with `if`."""
    return reductions.all(isclose(x1, x2, rtol, atol, equal_nan))


def _with_axes(x: Tensor, least: int) -> Tensor:
    return x[(None,) * (least - x.ndim)]


absolute = elementwise.abs
arccos, arcsin, arctan = elementwise.acos, elementwise.asin, elementwise.atan
arccosh, arcsinh, arctanh = elementwise.acosh, elementwise.asinh, elementwise.atanh
arctan2, conjugate = elementwise.atan2, elementwise.conj
mod, power = elementwise.remainder, elementwise.pow
concatenate = combining.concat
