"""Functions of sampled signals, which are vectors."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from aioflow.devices.interface import Array, DType, Shape
from aioflow.tensor.core import checks, dtypes
from aioflow.tensor.core.table import costing, promoted, routine
from aioflow.tensor.core.tensor import Tensor
from aioflow.tensor.interop.from_host import TensorLike, call


def convolve(x1: Tensor, x2: Tensor, /, mode: Literal["full", "same", "valid"] = "full") -> Tensor:
    """The convolution wherever the two overlap, as long as the longer, or where one is inside."""
    checks.check_choice("convolve", "mode", mode, ("full", "same", "valid"))
    return call(_CONVOLVE, x1, x2, mode=mode)


def interp(x: TensorLike, xp: Tensor, fp: Tensor, /) -> Tensor:
    """The values at `x` of straight lines through the points (`xp`, `fp`). `xp` must ascend."""
    return call(_INTERP, x, xp, fp)


def _check_vectors(*given: Shape) -> None:
    for shape in given:
        if len(shape) != 1 or not shape[0]:
            raise ValueError(f"needs vectors that are not empty, not shape {shape}")


def _convolved_shape(first: Shape, second: Shape, *, mode: str) -> Shape:
    _check_vectors(first, second)
    short, long = sorted(first + second)
    return (long + {"full": 1, "same": 0, "valid": -1}[mode] * (short - 1),)


def _convolve(xp: Any, x1: Array, x2: Array, *, mode: str) -> Array:
    return xp.convolve(x1, x2, mode=mode).astype(np.result_type(x1.dtype, x2.dtype), copy=False)


def _interpolated_shape(x: Shape, places: Shape, values: Shape) -> Shape:
    _check_vectors(places, values)
    if places != values:
        raise ValueError(f"xp has shape {places} but fp has {values}")
    return x


def _interpolated_dtype(x: Array, places: Array, values: Array) -> DType:
    if "c" in (x.dtype.kind, places.dtype.kind):
        raise TypeError
    return np.result_type(values.dtype, dtypes.float64)


def _interp(xp: Any, x: Array, places: Array, values: Array) -> Array:
    values = values.astype(_interpolated_dtype(x, places, values))  # CuPy wants them contiguous
    x, places = (each.astype(dtypes.float64) for each in (x, places))
    return xp.interp(x.reshape(-1), places, values).reshape(x.shape)


_CONVOLVE = routine(
    "convolve", _convolved_shape, promoted, _convolve, lambda _, x1, x2: x1.size * x2.size
)
_INTERP = routine("interp", _interpolated_shape, _interpolated_dtype, _interp, costing(8))
