"""The op rows behind `af.linalg`: LAPACK on the CPU, cuSOLVER on a GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from aioflow.devices import Device
from aioflow.devices.cpu import lapack
from aioflow.devices.interface import Array, DType, Shape
from aioflow.tensor.core import dtypes, shapes
from aioflow.tensor.core.op import Op
from aioflow.tensor.core.spec import Spec
from aioflow.tensor.core.table import promoted, routine
from aioflow.tensor.core.tensor import Tensor
from aioflow.tensor.interop.from_host import as_tensor, call


def _working(*ones: Array, **_: Any) -> DType:
    """Integers are factorised as float64."""
    if any(each.dtype == dtypes.float16 for each in ones):
        raise TypeError
    return np.result_type(*[x.dtype if x.dtype.kind in "fc" else dtypes.float64 for x in ones])


def _real(x: Array, **_: Any) -> DType:
    return np.dtype(_working(x).char.lower())


def _complex(x: Array, **_: Any) -> DType:
    return np.dtype(_working(x).char.upper())


def _cost(result: Spec, x: Spec, *_: Spec) -> int:
    assert x.shape
    return max(x.size, result.size) * max(min(x.shape[-2:]), 16)


def _library(xp: Any, x: Array) -> Any:
    """`xp.linalg`, or for a large matrix on the CPU the versions that let go of the GIL."""
    return lapack if xp is np and lapack.is_long(x) else xp.linalg


def _singular_values(xp: Any, x: Array) -> Array:
    if _library(xp, x) is lapack:
        return lapack.svdvals(x)
    return xp.linalg.svd(x, compute_uv=False)  # CuPy has no `svdvals`


def _stack(shape: Shape) -> tuple[Shape, int, int]:
    """The batch axes, the rows and the columns."""
    if len(shape) < 2:
        raise LinAlgError(f"needs a matrix or a stack of them, not shape {shape}")
    return shape[:-2], shape[-2], shape[-1]


def _square(shape: Shape, **_: Any) -> Shape:
    if _stack(shape)[1] != shape[-1]:
        raise LinAlgError(f"needs square matrices, not shape {shape}")
    return shape


def _per_row(shape: Shape) -> Shape:
    return _square(shape)[:-1]


def _per_matrix(shape: Shape) -> Shape:
    return _square(shape)[:-2]


def _factorisation(
    name: str,
    shape_rule: Callable[..., Sequence[Shape]],
    dtype_rules: Sequence[Callable[..., DType]],
    function: Callable[..., Sequence[Array]],
) -> Callable[..., list[Tensor]]:
    """A function with several results. One op packs them all, and one more cuts out each.

    Unlike one instruction with several results, that also works when shapes depend on data.
    """

    def pack(device: Device, out: Array, x: Array, **params: Any) -> None:
        start = 0
        for part in function(device._xp, x, **params):
            out[start : start + part.size].reshape(part.shape)[...] = part
            start += part.size

    def cutter(place: int) -> Op:
        def cut(device: Device, out: Array, packed: Array, x: Array, **params: Any) -> None:
            start = sum(map(math.prod, shape_rule(x.shape, **params)[:place]))
            part = packed[start : start + out.size].reshape(out.shape)
            out[...] = part if out.dtype.kind == "c" else part.real

        return Op(
            name,
            lambda _, shape, **params: shape_rule(shape, **params)[place],
            lambda _, x, **params: dtype_rules[place](x),
            cut,
        )

    packer = Op(
        name,
        lambda shape, **params: (sum(map(math.prod, shape_rule(shape, **params))),),
        lambda x, **_: np.result_type(*[rule(x) for rule in dtype_rules]),
        pack,
        cost=_cost,
    )
    cutters = [cutter(place) for place in range(len(dtype_rules))]

    def results(x: Tensor, **params: Any) -> list[Tensor]:
        x = as_tensor(name, x)
        packed = call(packer, x, **params)
        return [call(op, packed, x, **params) for op in cutters]

    return results


def _svd_shapes(shape: Shape, *, full: bool) -> list[Shape]:
    batch, m, n = _stack(shape)
    k = min(m, n)
    return [(*batch, m, m if full else k), (*batch, k), (*batch, n if full else k, n)]


def _qr_shapes(shape: Shape, *, mode: str) -> list[Shape]:
    batch, m, n = _stack(shape)
    k = m if mode == "complete" else min(m, n)
    return [(*batch, m, k), (*batch, k, n)]


def _eigen_shapes(shape: Shape) -> list[Shape]:
    return [_per_row(shape), shape]


def _cholesky(xp: Any, x: Array, *, upper: bool) -> Array:
    lower = xp.linalg.cholesky(x)
    return xp.conjugate(lower).swapaxes(-1, -2) if upper else lower


def _solved_shape(a: Shape, b: Shape) -> Shape:
    core = b[-2:]
    if core[:1] != _square(a)[-1:]:
        raise ValueError(f"shapes {a} and {b} do not align")
    return (*shapes.broadcast(a[:-2], b[:-2]), *core)


def _solve(xp: Any, a: Array, b: Array) -> Array:
    columns = b[:, None] if b.ndim == 1 else b
    batch = shapes.broadcast(a.shape[:-2], columns.shape[:-2])  # CuPy does not broadcast
    a, columns = (xp.broadcast_to(each, batch + each.shape[-2:]) for each in (a, columns))
    solution = _library(xp, a).solve(a, columns)
    return solution[..., 0] if b.ndim == 1 else solution


def _power(xp: Any, x: Array, *, n: int) -> Array:
    return x.copy() if n == 1 else xp.linalg.matrix_power(x, n)


def _tolerances(shape: Shape, *rtol: Shape) -> Shape:
    batch = _stack(shape)[0]
    for each in rtol:
        shapes.check_fits(each, batch)
    return batch


def _significant(x: Array, values: Array, rtol: Sequence[Array]) -> Array:
    """Which of the singular values of `x`, greatest first, count as more than zero."""
    usual = max(x.shape[-2:]) * np.finfo(values.dtype).eps
    return values > values[..., :1] * (rtol[0][..., None] if rtol else usual)


def _rank(xp: Any, x: Array, *rtol: Array) -> Array:
    return _significant(x, _singular_values(xp, x), rtol).sum(axis=-1, keepdims=False)


def _pseudoinverse(xp: Any, x: Array, *rtol: Array) -> Array:
    u, values, vh = xp.linalg.svd(x, full_matrices=False)
    inverses = 1 / xp.where(_significant(x, values, rtol), values, math.inf)
    return xp.conjugate(xp.matmul(u * inverses[..., None, :], vh)).swapaxes(-1, -2)


def _crossed_shape(left: Shape, right: Shape, *, axis: int) -> Shape:
    others = []
    for shape in (left, right):
        if shape[shapes.one_axis(axis, len(shape))] != 3:
            raise ValueError(f"axis {axis} of shape {shape} must have length 3")
        others.append(shapes.reduced(shape, axis=(axis,), keepdims=False))
    batch = shapes.broadcast(*others)
    at = shapes.one_axis(axis, len(batch) + 1)
    return (*batch[:at], 3, *batch[at:])


def _largest_magnitude(xp: Any, x: Array, *, axis: Shape | None, keepdims: bool) -> Array:
    return (x.max if x.size else x.sum)(axis=axis, keepdims=keepdims)


svd = _factorisation(
    "svd",
    _svd_shapes,
    (_working, _real, _working),
    lambda xp, x, full: xp.linalg.svd(x, full_matrices=full),
)
qr = _factorisation(
    "qr", _qr_shapes, (_working, _working), lambda xp, x, mode: _library(xp, x).qr(x, mode)
)
eigh = _factorisation("eigh", _eigen_shapes, (_real, _working), lambda xp, x: xp.linalg.eigh(x))
eig = _factorisation("eig", _eigen_shapes, (_complex, _complex), lambda xp, x: xp.linalg.eig(x))
slogdet = _factorisation(
    "slogdet",
    lambda shape: [_per_matrix(shape)] * 2,
    (_working, _real),
    lambda xp, x: _library(xp, x).slogdet(x),
)

CHOLESKY = routine("cholesky", _square, _working, _cholesky, _cost)
DET = routine("det", _per_matrix, _working, lambda xp, x: _library(xp, x).det(x), _cost)
INV = routine("inv", _square, _working, lambda xp, x: xp.linalg.inv(x), _cost)
SOLVE = routine("solve", _solved_shape, _working, _solve, _cost)
EIGVALSH = routine("eigvalsh", _per_row, _real, lambda xp, x: _library(xp, x).eigvalsh(x), _cost)
EIGVALS = routine(
    "eigvals",
    _per_row,
    _complex,
    lambda xp, x: _library(xp, x).eigvals(x).astype(_complex(x)),
    _cost,
)
SVDVALS = routine(
    "svdvals",
    lambda shape: _svd_shapes(shape, full=False)[1],
    _real,
    _singular_values,
    _cost,
)
POWER = routine(
    "matrix_power", _square, lambda x, n: _working(x) if n < 0 else x.dtype, _power, _cost
)
RANK = routine("matrix_rank", _tolerances, lambda x, *_: _working(x) and dtypes.int64, _rank, _cost)
PINV = routine(
    "pinv",
    lambda shape, *rtol: (*_tolerances(shape, *rtol), shape[-1], shape[-2]),
    lambda x, *_: _working(x),
    _pseudoinverse,
    _cost,
)
CROSS = routine(
    "cross",
    _crossed_shape,
    lambda x1, x2, axis: (x1 - x2).dtype,
    lambda xp, x1, x2, axis: xp.cross(x1, x2, axis=axis),
)
LARGEST_MAGNITUDE = routine("vector_norm", shapes.reduced, promoted, _largest_magnitude)
