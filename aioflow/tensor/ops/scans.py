"""Running sums, products and differences."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from aioflow.devices import Device
from aioflow.devices.interface import Array, DType, Shape
from aioflow.tensor.core import checks, dtypes, shapes
from aioflow.tensor.core.op import Op
from aioflow.tensor.core.spec import Spec
from aioflow.tensor.core.table import OPS
from aioflow.tensor.core.tensor import Tensor, apply
from aioflow.tensor.interop.from_host import TensorLike, as_tensor, as_tensors, call
from aioflow.tensor.ops import manipulation, reductions, views


def cumulative_sum(
    x: Tensor, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The running sums along `axis`, which a vector can leave out. The dtype is as for `sum`."""
    return _scan(_SUMS, x, axis, dtype, include_initial)


def cumulative_prod(
    x: Tensor, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The running products along `axis`, which a vector can leave out."""
    return _scan(_PRODUCTS, x, axis, dtype, include_initial)


def cumsum(x: Tensor, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """`cumulative_sum`; with no axis, of `x` flattened."""
    return _scan(_SUMS, views.reshape(x, -1) if axis is None else x, axis, dtype, False)


def cumprod(x: Tensor, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """`cumulative_prod`; with no axis, of `x` flattened."""
    return _scan(_PRODUCTS, views.reshape(x, -1) if axis is None else x, axis, dtype, False)


def diff(
    x: Tensor,
    /,
    n: int = 1,
    axis: int = -1,
    *,
    prepend: TensorLike | None = None,
    append: TensorLike | None = None,
) -> Tensor:
    """The differences between neighbours along `axis`, taken `n` times."""
    x = as_tensor("diff", x)
    n, axis = checks.whole_numbers("diff", "n and axis", (n, axis))
    if n < 0:
        raise ValueError(f"diff: n must be 0 or more, not {n}")
    if n == 0:
        return x.__copy__()
    if prepend is not None or append is not None:
        x = _extended(x, axis, prepend, append)
    difference = OPS["not_equal" if x._spec.dtype == dtypes.bool else "subtract"]
    for _ in range(n):
        later, earlier = (views.sliced("diff", x, axis, part) for part in np.s_[1:, :-1])
        x = apply(difference, (later, earlier))
    return x


def _extended(x: Tensor, axis: int, before: TensorLike | None, after: TensorLike | None) -> Tensor:
    """A single number stands for one layer of `x`."""
    parts = as_tensors("diff", [each for each in (before, x, after) if each is not None])
    if any(each._spec.ndim == 0 for each in parts):
        layer = reductions.any(views.sliced("diff", x, axis, slice(0)), axis, keepdims=True)
        parts = [
            views.broadcast_arrays(each, layer)[0] if each._spec.ndim == 0 else each
            for each in parts
        ]
    return manipulation.concat(parts, axis)


def _scan(op: Op, x: Tensor, axis: int | None, dtype: Any, initial: bool) -> Tensor:
    axis = None if axis is None else checks.whole_number(op.name, "axis", axis)
    dtype = None if dtype is None else dtypes.supported(op.name, dtype)
    return call(op, x, axis=axis, dtype=dtype, initial=bool(initial))


def _scanned_shape(shape: Shape, *, axis: int | None, initial: bool, **_: Any) -> Shape:
    if axis is None and len(shape) > 1:
        raise ValueError(f"name the axis for shape {shape}")
    shape = shape or (1,)
    at = shapes.one_axis(axis or 0, len(shape))
    return shapes.with_length(shape, at, shape[at] + initial)


def _scanned_dtype(one: Array, *, dtype: DType | None, **_: Any) -> Any:
    return one.sum(dtype=dtype).dtype


def _running(name: str, method: str, ufunc: np.ufunc) -> Op:
    def compute(
        device: Device, out: Array, x: Array, *, axis: int | None, initial: bool, **_: Any
    ) -> None:
        at = shapes.one_axis(axis or 0, out.ndim)

        def block(x: Array, out: Array) -> None:
            if x.size == x.shape[at]:  # NumPy keeps the GIL unless a lone line is 1-d and uncast
                line = x.reshape(-1).astype(out.dtype, copy=False)
                out[...] = getattr(line, method)(axis=0, dtype=out.dtype).reshape(x.shape)
            else:
                out[...] = getattr(x, method)(axis=at, dtype=out.dtype)

        if initial:
            out[shapes.along(at, out.ndim, slice(1))] = ufunc.identity
            out = out[shapes.along(at, out.ndim, slice(1, None))]
        if out.size:
            device._map_blocks(block, x.reshape(out.shape), out, (at,))

    def direct(result: Spec, x: Spec, *, axis: int | None, initial: bool, **_: Any) -> Any:
        plain = x.ndim and not initial
        return partial(ufunc.accumulate, axis=axis or 0, dtype=result.dtype) if plain else None

    return Op(name, _scanned_shape, _scanned_dtype, compute, pace=4.0, direct=direct)


_SUMS = _running("cumulative_sum", "cumsum", np.add)
_PRODUCTS = _running("cumulative_prod", "cumprod", np.multiply)
