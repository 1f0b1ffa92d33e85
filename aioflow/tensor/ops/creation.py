"""New tensors, and casts."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from aioflow import devices
from aioflow.devices import CPU, Device
from aioflow.devices.interface import DType, Shape
from aioflow.runtime import type_name
from aioflow.tensor.core import checks, dtypes
from aioflow.tensor.core.dispatch import NUMBERS
from aioflow.tensor.core.shapes import ShapeLike, blaming
from aioflow.tensor.core.table import OPS
from aioflow.tensor.core.tensor import Tensor, apply
from aioflow.tensor.interop import dlpack
from aioflow.tensor.interop.from_host import (
    TensorLike,
    as_tensor,
    first_tensor,
    from_host,
    share_host,
)
from aioflow.tensor.ops import views

DeviceLike = Device | str | None


def asarray(
    obj: Any, /, dtype: Any = None, *, device: DeviceLike = None, copy: bool | None = None
) -> Tensor:
    """`obj` as a tensor.

    Host data is copied now, on the caller, so changing it later changes nothing. With `copy=False`
    the tensor uses the array's own memory, which must then be left alone while work is pending.
    Another library's GPU array is shared in that way too; asking for a copy of one blocks for it.
    """
    wanted = None if dtype is None else dtypes.supported("asarray", dtype)
    tensor = obj if isinstance(obj, Tensor) else dlpack.from_gpu_array(obj)
    if tensor is not None:
        cast = tensor if wanted is None else astype(tensor, wanted, copy=False)
        if copy is False and cast is not tensor:
            raise ValueError("asarray: copy=False, but another dtype needs a copy")
        result = dlpack.placed("asarray", cast, device, copy if cast is tensor else None)
        return result if tensor is obj else dlpack.detached(result, tensor)
    if device is None and (inner := first_tensor(obj)) is not None:
        device = inner.device
    place = devices.find(device)
    if copy is not False:
        return from_host("asarray", obj, place, wanted)
    if place is not CPU:
        raise ValueError(f"asarray: copy=False, but host data needs a copy to reach {place}")
    return share_host(obj, wanted)


def astype(x: Tensor, dtype: Any, /, *, copy: bool = True, device: DeviceLike = None) -> Tensor:
    """`x` cast to `dtype`. With `copy=False`, `x` itself if it has that dtype."""
    x, wanted = as_tensor("astype", x), dtypes.supported("astype", dtype)
    if copy or x._latest_spec().dtype is None or x.dtype != wanted:
        x = apply(OPS["astype"], (x,), {"dtype": wanted})
    return x if device is None else x.to_device(device)


def empty(shape: ShapeLike, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
    """A tensor whose elements are not set."""
    return generate("empty", (), checks.checked("empty", shape), _or_float(dtype), device)


def zeros(shape: ShapeLike, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
    """A tensor of zeros."""
    return generate("full", (0,), checks.checked("zeros", shape), _or_float(dtype), device)


def ones(shape: ShapeLike, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
    """A tensor of ones."""
    return generate("full", (1,), checks.checked("ones", shape), _or_float(dtype), device)


def full(
    shape: ShapeLike, fill_value: TensorLike, dtype: Any = None, *, device: DeviceLike = None
) -> Tensor:
    """A tensor filled with one number, or copies of a tensor, whose type is the default dtype."""
    if isinstance(fill_value, Tensor) or (isinstance(fill_value, np.ndarray) and fill_value.ndim):
        return views.broadcast_to(asarray(fill_value, dtype, device=device), shape).__copy__()
    value = _fill_value(fill_value, dtype)
    return generate("full", (value.item(),), checks.checked("full", shape), value.dtype, device)


def empty_like(x: Tensor, /, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
    """`empty` with the shape, dtype and device of `x`."""
    if isinstance(x, Tensor) and x._latest_spec().nbytes < 0:  # asking for its shape would block
        return zeros_like(x, dtype, device=device)
    return empty(**_like(x, dtype, device))


def zeros_like(x: Tensor, /, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
    """`zeros` with the shape, dtype and device of `x`."""
    return _filled_like(x, 0, dtype, device)


def ones_like(x: Tensor, /, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
    """`ones` with the shape, dtype and device of `x`."""
    return _filled_like(x, 1, dtype, device)


def full_like(
    x: Tensor, /, fill_value: complex, dtype: Any = None, *, device: DeviceLike = None
) -> Tensor:
    """`full` with the shape, dtype and device of `x`."""
    if isinstance(x, Tensor) and x._latest_spec().nbytes < 0:  # asking for its shape would block
        like = x if dtype is None else astype(x != x, dtype)  # any dtype can take booleans
        filled = apply(OPS["full_like"], (like, _fill_value(fill_value, dtype).item()))
        return filled if device is None else filled.to_device(device)
    return full(fill_value=fill_value, **_like(x, dtype, device))


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    dtype: Any = None,
    *,
    device: DeviceLike = None,
) -> Tensor:
    """Evenly spaced numbers from `start` up to but not including `stop`."""
    if (
        stop is None
        and type(start) is int
        and type(step) is int
        and step == 1
        and 0 <= start < 1 << 62
    ):
        return generate(
            "arange", (0, start, 1), (start,), np.int64 if dtype is None else dtype, device
        )
    bounds = [_number("arange", n) for n in ((0, start) if stop is None else (start, stop))]
    step = _number("arange", step)
    if step == 0 or not all(map(math.isfinite, (*bounds, step))):
        raise ValueError(f"arange: cannot count from {bounds[0]} to {bounds[1]} in steps of {step}")
    length = max(math.ceil((bounds[1] - bounds[0]) / step), 0)
    dtype = np.result_type(*bounds, step, 0) if dtype is None else dtype
    return generate("arange", (*bounds, step), (length,), dtype, device)


def linspace(
    start: complex,
    stop: complex,
    /,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`."""
    shape = checks.checked("linspace", operator.index(num))
    ends = _number("linspace", start), _number("linspace", stop)
    dtype = np.result_type(*ends, 0.0) if dtype is None else dtype
    return generate("linspace", (*ends, *shape, bool(endpoint)), shape, dtype, device)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: Any = None,
    *,
    device: DeviceLike = None,
) -> Tensor:
    """A matrix with ones on its `k`th diagonal and zeros elsewhere."""
    shape = checks.checked("eye", (n_rows, n_rows if n_cols is None else n_cols))
    return generate("eye", (*shape, operator.index(k)), shape, _or_float(dtype), device)


def generate(
    name: str, args: tuple[Any, ...], shape: Shape, dtype: Any, device: DeviceLike
) -> Tensor:
    params = {"shape": shape, "dtype": dtypes.supported(name, dtype)}
    return apply(OPS[name], args, params, devices.find(device))


def _or_float(dtype: Any) -> Any:
    return dtypes.float64 if dtype is None else dtype


def _filled_like(x: Tensor, value: int, dtype: Any, device: DeviceLike) -> Tensor:
    if type(x) is not Tensor or x._spec.nbytes < 0 or dtype is not None or device is not None:
        return full_like(x, value, dtype=dtype, device=device)
    spec = x._spec
    return apply(OPS["full"], (value,), {"shape": spec.shape, "dtype": spec.dtype}, spec.device)


def _like(x: Tensor, dtype: Any, device: DeviceLike) -> dict[str, Any]:
    like = x if isinstance(x, (Tensor, np.ndarray)) else asarray(x)
    device = device or (like.device if isinstance(like, Tensor) else None)
    return {"shape": like.shape, "dtype": like.dtype if dtype is None else dtype, "device": device}


def _fill_value(value: Any, dtype: Any) -> np.ndarray[Any, DType]:
    if dtype is None and type(value) is float:
        return np.array(value)
    _number("full", value)
    with blaming("full"):
        return np.array(value, dtype=None if dtype is None else dtypes.supported("full", dtype))


def _number(caller: str, value: Any) -> Any:
    if type(value) in NUMBERS:
        return value
    if isinstance(value, (np.generic, np.ndarray, Tensor)) and value.shape == ():
        value = value.item()
    if not isinstance(value, tuple(NUMBERS)):
        raise TypeError(f"{caller}: expected a number, not {type_name(value)}")
    return value
