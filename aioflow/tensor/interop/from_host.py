"""Host data as tensors, and what else ops accept in a tensor's place."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aioflow import devices
from aioflow.devices import CPU, Device
from aioflow.devices.interface import Array, DType
from aioflow.runtime import type_name
from aioflow.tensor.core import checks, dtypes
from aioflow.tensor.core.dispatch import first_device
from aioflow.tensor.core.layout import Layout
from aioflow.tensor.core.op import Op
from aioflow.tensor.core.spec import spec_of
from aioflow.tensor.core.storage import Buffer, view_of
from aioflow.tensor.core.table import OPS
from aioflow.tensor.core.tensor import Tensor, apply, tensor_on, tensor_through
from aioflow.tensor.core.tracing import tracer
from aioflow.tensor.interop import numpy_dlpack
from aioflow.tensor.interop.transfer import move

TensorLike = Tensor | NDArray[Any] | complex

_ITEMS_SEARCHED = 8


def as_tensor(caller: str, value: Any) -> Tensor:
    return value if type(value) is Tensor else from_host(caller, value, devices.find(None))


def as_tensors(caller: str, values: Iterable[Any]) -> list[Tensor]:
    """Host data goes to the device of the first tensor."""
    given = list(values)
    device = first_device(given)
    return [x if type(x) is Tensor else from_host(caller, x, device) for x in given]


def as_array(x: TensorLike) -> TensorLike:
    """For the places where an array's methods are needed, or CuPy takes no Python number."""
    return x if type(x) is Tensor or not isinstance(x, (int, float, complex)) else np.asarray(x)


def call(op: Op, /, *values: Any, **params: Any) -> Tensor:
    """Apply an op that needs every operand to be an array."""
    for value in values:
        if type(value) is not Tensor:
            return apply(op, [as_array(each) for each in values], params)
    return apply(op, values, params)


def call_reduction(name: str, x: Any, axis: Any, keepdims: Any, options: Any = None) -> Tensor:
    axes = axis if axis is None else checks.whole_numbers(name, "axis", axis)
    params = {"axis": axes, "keepdims": bool(keepdims)}
    if options:
        params |= options
    return apply(OPS[name], (x if type(x) is Tensor else as_tensor(name, x),), params)


def from_host(caller: str, data: Any, device: Device, dtype: DType | None = None) -> Tensor:
    """A snapshot of `data`, taken now. Lists of tensors are stacked, so nothing waits for them."""
    if (inner := first_tensor(data)) is not None:
        return move(_stacked(caller, data, inner._spec.device, dtype), device)
    if (trace := tracer.get()) is not None:
        return trace.constant(lambda: from_host(caller, data, device, dtype))
    array = _as_array(caller, data, dtype)
    dtype = dtypes.supported(caller, array.dtype if dtype is None else dtype)
    snapshot = device._staging(array.shape, dtype)
    if snapshot is None:
        snapshot = CPU._empty(array.shape, dtype)
    snapshot[...] = array
    return adopt(snapshot) if device is CPU else move(adopt(snapshot), device)


def first_tensor(data: Any) -> Tensor | None:
    """The first tensor near the start of nested lists or tuples.

    Searching a long list whole would triple the cost of reading it. NumPy waits for any missed.
    """
    if type(data) in (list, tuple):
        for item in data[:_ITEMS_SEARCHED]:
            if (found := item if type(item) is Tensor else first_tensor(item)) is not None:
                return found
    return None


def _stacked(caller: str, data: Any, device: Device, dtype: DType | None) -> Tensor:
    parts = [x if type(x) is Tensor else from_host(caller, x, device, dtype) for x in data]
    if dtype is not None:
        parts = [apply(OPS["astype"], (x,), {"dtype": dtype}) for x in parts]
    return apply(OPS["stack"], [move(x, device) for x in parts], {"axis": 0})


def adopt(array: Array, device: Device = CPU) -> Tensor:
    """A tensor that owns a C-contiguous array of the device's."""
    return tensor_on(Buffer(spec_of(array.shape, array.dtype, device), array))


def share_host(data: Any, dtype: DType | None) -> Tensor:
    """A tensor on the very memory of `data`."""
    if numpy_dlpack.is_torch_bfloat16(data):
        data = numpy_dlpack.to_array(data)
    try:
        array = np.asarray(data, dtype=dtype, copy=False)
    except ValueError:
        raise ValueError(
            f"asarray: copy=False, but this {type_name(data)} cannot be used without a copy"
        ) from None
    if dtypes.supported("asarray", array.dtype) != array.dtype or not array.flags.aligned:
        raise ValueError("asarray: copy=False, but byte-swapped or misaligned data needs a copy")
    spec = spec_of(array.shape, array.dtype, CPU)
    buffer = Buffer(spec, array.view())
    buffer.shared = True
    tensor = tensor_on(buffer)
    if not (array.flags.c_contiguous and array.flags.writeable):
        buffer.array, layout = _span(array)
        writable = array.flags.writeable and not layout.repeats_elements
        return tensor_through(tensor, view_of(buffer, layout, writable), spec)
    return tensor


def _as_array(caller: str, data: Any, dtype: DType | None) -> Array:
    if isinstance(data, np.ma.MaskedArray):
        raise TypeError(f"{caller}: tensors have no mask; pass the array's filled() values")
    if not isinstance(data, (np.ndarray, np.generic)):
        if data is None or isinstance(data, (str, dict, set)):
            raise TypeError(f"{caller}: expected a tensor, array or number, not {type_name(data)}")
        if numpy_dlpack.is_torch_bfloat16(data):
            return numpy_dlpack.to_array(data)
        return np.asarray(data, dtype=dtype)
    return data


def _span(array: Array) -> tuple[Array, Layout]:
    """The flat stretch of memory that a strided array lies in, and its layout there."""
    if not array.size:
        return np.empty(0, array.dtype), Layout(0, array.shape, (1,) * array.ndim)
    if any(step % array.itemsize for step in array.strides):
        raise ValueError("asarray: copy=False, but strides of part of an element need a copy")
    strides = tuple(step // array.itemsize for step in array.strides)
    reach = [(length - 1) * step for length, step in zip(array.shape, strides, strict=True)]
    lowest = array[(*[slice(-1, None) if step < 0 else slice(1) for step in strides], ...)]
    length = sum(map(abs, reach)) + 1
    raw = lowest.view(f"V{array.itemsize}")  # as_strided cannot keep bfloat16
    span = np.lib.stride_tricks.as_strided(raw, (length,), (array.itemsize,)).view(array.dtype)
    return span, Layout(-sum(each for each in reach if each < 0), array.shape, strides)
