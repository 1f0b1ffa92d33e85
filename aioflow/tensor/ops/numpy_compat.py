"""NumPy's everyday functions that the standard lacks, each in terms of those that it has."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from aioflow.devices import Device
from aioflow.devices.dtypes import kind_of
from aioflow.devices.interface import Array
from aioflow.tensor.core import checks, dtypes, layout, shapes
from aioflow.tensor.core.op import Op
from aioflow.tensor.core.shapes import blaming
from aioflow.tensor.core.table import OPS
from aioflow.tensor.core.tensor import Tensor, apply
from aioflow.tensor.interop.from_host import TensorLike, as_tensor, as_tensors
from aioflow.tensor.ops import creation, elementwise, manipulation, reductions, searching, views
from aioflow.tensor.ops.creation import DeviceLike


def array(
    obj: Any, /, dtype: Any = None, *, device: DeviceLike = None, copy: bool | None = True
) -> Tensor:
    """`asarray`, but a copy unless told otherwise."""
    return creation.asarray(obj, dtype, device=device, copy=copy)


def copy(x: Tensor, /) -> Tensor:
    """A copy of `x` that shares no memory with it."""
    return as_tensor("copy", x).__copy__()


def identity(n: int, /, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
    """The square `eye`."""
    return creation.eye(n, dtype=dtype, device=device)


def ravel(x: Tensor, /) -> Tensor:
    """`x` with one axis; a view where its strides allow one."""
    return views.reshape(x, -1)


def transpose(x: Tensor, /, axes: Sequence[int] | None = None) -> Tensor:
    """`permute_dims`; with no axes, reverses them."""
    return as_tensor("transpose", x).T if axes is None else views.permute_dims(x, axes)


def atleast_1d(x: TensorLike, /) -> Tensor:
    """`x`, or a single number as a vector."""
    return _with_axes(as_tensor("atleast_1d", x), 1)


def atleast_2d(x: TensorLike, /) -> Tensor:
    """`x`, or a number or vector as one row."""
    return _with_axes(as_tensor("atleast_2d", x), 2)


def vstack(arrays: Iterable[Tensor], /) -> Tensor:
    """The tensors one below another, with a vector as a row."""
    return manipulation.concat(map(atleast_2d, as_tensors("vstack", arrays)))


def hstack(arrays: Iterable[Tensor], /) -> Tensor:
    """Vectors end to end, or other tensors joined along their second axis."""
    parts = [atleast_1d(x) for x in as_tensors("hstack", arrays)]
    return manipulation.concat(parts, int(any(x.ndim > 1 for x in parts)))


def column_stack(arrays: Iterable[Tensor], /) -> Tensor:
    """The tensors side by side, with a vector as a column."""
    parts = as_tensors("column_stack", arrays)
    return manipulation.concat([x if x.ndim > 1 else atleast_2d(x).T for x in parts], 1)


def append(x: Tensor, /, values: TensorLike, axis: int | None = None) -> Tensor:
    """`concat` of the two; with no axis, flattened."""
    return manipulation.concat(as_tensors("append", (x, values)), axis)


def split(x: Tensor, indices_or_sections: int | Sequence[int], /, axis: int = 0) -> list[Tensor]:
    """Views of this many equal parts of `x`, which takes its shape, or cut at these positions."""
    return _split("split", x, indices_or_sections, axis, evenly=True)


def array_split(
    x: Tensor, indices_or_sections: int | Sequence[int], /, axis: int = 0
) -> list[Tensor]:
    """`split`, but the first parts are one longer if the length does not divide."""
    return _split("array_split", x, indices_or_sections, axis, evenly=False)


def _split(name: str, x: Tensor, given: Any, axis: int, *, evenly: bool) -> list[Tensor]:
    x = as_tensor(name, x)
    cuts = checks.whole_numbers(name, "indices_or_sections", given)
    if not isinstance(given, Iterable) or getattr(given, "ndim", None) == 0:
        with blaming(name):
            (count,), length = cuts, x.shape[shapes.one_axis(axis, x.ndim)]
        if count < 1 or (evenly and length % count):
            raise ValueError(f"{name}: a length of {length} does not make {count} equal parts")
        each, left_over = divmod(length, count)
        cuts = tuple(each * part + min(part, left_over) for part in range(1, count))
    bounds = itertools.pairwise((None, *cuts, None))
    return [views.sliced(name, x, axis, slice(*pair)) for pair in bounds]


def fill_diagonal(x: Tensor, /, val: TensorLike) -> None:
    """Set the main diagonal of a matrix, in place."""
    if not isinstance(x, Tensor) or x.ndim != 2:
        raise ValueError("fill_diagonal: needs a tensor of 2 dimensions")
    places = np.arange(min(x.shape))
    x[places, places] = val


def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The product of each element of `x1` with each of `x2`, as a matrix."""
    left, right = map(ravel, as_tensors("outer", (x1, x2)))
    return left[:, None] * right


def diag(x: Tensor, /, k: int = 0) -> Tensor:
    """The `k`th diagonal of a matrix, or the matrix that has a vector as that diagonal."""
    x, k = as_tensor("diag", x), checks.whole_number("diag", "k", k)
    if x.ndim not in (1, 2):
        raise ValueError(f"diag: needs 1 or 2 dimensions, not {x.ndim}")
    if x.ndim == 2:
        return views.diagonal(x, k)
    rows, _ = views.broadcast_arrays(x, x[:, None])
    above, below = max(k, 0), max(-k, 0)
    return manipulation.pad(
        manipulation.tril(manipulation.triu(rows)), ((below, above), (above, below))
    )


def trace(
    x: Tensor, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None
) -> Tensor:
    """The sum of a `diagonal`."""
    return reductions.sum(views.diagonal(x, offset, axis1, axis2), -1, dtype)


def flatnonzero(x: Tensor, /) -> Tensor:
    """The positions in `x` flattened of the elements that are not zero."""
    return searching.nonzero(ravel(x))[0]


def argwhere(x: Tensor, /) -> Tensor:
    """`nonzero`, with a row for each element."""
    return manipulation.stack(searching.nonzero(x), 1)


def unravel_index(indices: TensorLike, /, shape: shapes.ShapeLike) -> tuple[Tensor, ...]:
    """Positions in a flattened tensor of this shape, as one for each axis. They wrap around."""
    flat = as_tensor("unravel_index", indices)
    lengths = checks.checked("unravel_index", shape)
    if flat.dtype.kind not in "iu":
        raise TypeError(f"unravel_index: indices must be integers, not {flat.dtype}")
    flat, strides = flat.astype(np.int64, copy=False), layout.contiguous(lengths).strides
    return tuple(flat // step % length for step, length in zip(strides, lengths, strict=True))


def logspace(
    start: float,
    stop: float,
    /,
    num: int = 50,
    endpoint: bool = True,
    base: float = 10.0,
    *,
    device: DeviceLike = None,
) -> Tensor:
    """`base` to the powers that `linspace` gives."""
    return elementwise.pow(base, creation.linspace(start, stop, num, endpoint, device=device))


def deg2rad(x: TensorLike, /) -> Tensor:
    """Degrees as radians."""
    return elementwise.multiply(x, math.pi / 180)


def rad2deg(x: TensorLike, /) -> Tensor:
    """Radians as degrees."""
    return elementwise.multiply(x, 180 / math.pi)


def angle(x: TensorLike, /) -> Tensor:
    """The phase of each complex number, in radians."""
    return elementwise.atan2(elementwise.imag(x), elementwise.real(x))


def nan_to_num(
    x: Tensor, /, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """A copy with these in place of NaN and the infinities; by default, the greatest floats."""
    x = as_tensor("nan_to_num", x)
    if x.dtype.kind == "c":
        real, imag = (
            nan_to_num(part, nan=nan, posinf=posinf, neginf=neginf) for part in (x.real, x.imag)
        )
        return real + imag * 1j
    if kind_of(x.dtype) != "f":
        return x.copy()
    most = float(dtypes.float_info(x.dtype).max)
    result = elementwise.where(x == math.inf, most if posinf is None else posinf, x)
    result = elementwise.where(x == -math.inf, -most if neginf is None else neginf, result)
    return elementwise.where(x == x, result, nan)


def array_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Whether the shapes and all elements are equal, as a tensor: await it, or block with `if`."""
    return apply(_ARRAY_EQUAL, as_tensors("array_equal", (x1, x2)))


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
    return apply(OPS["isclose"], as_tensors("isclose", (x1, x2)), params)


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


def _array_equal(device: Device, out: Array, x1: Array, x2: Array) -> None:
    out[...] = x1.shape == x2.shape and (x1 == x2).all()


_ARRAY_EQUAL = Op("array_equal", lambda *_: (), lambda *_: dtypes.bool, _array_equal)

absolute, around = elementwise.abs, elementwise.round
amax, amin = reductions.max, reductions.min
degrees, radians = rad2deg, deg2rad
arccos, arcsin, arctan = elementwise.acos, elementwise.asin, elementwise.atan
arccosh, arcsinh, arctanh = elementwise.acosh, elementwise.asinh, elementwise.atanh
arctan2, conjugate = elementwise.atan2, elementwise.conj
mod, power = elementwise.remainder, elementwise.pow
concatenate = manipulation.concat
