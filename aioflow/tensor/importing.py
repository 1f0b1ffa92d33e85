"""Host data as tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from aioflow.devices import CPU, Device
from aioflow.devices.interface import Array, DType
from aioflow.tensor import dtypes
from aioflow.tensor.layout import Layout
from aioflow.tensor.spec import spec_of
from aioflow.tensor.storage import View, new_buffer
from aioflow.tensor.tensor import Tensor
from aioflow.tensor.tracing import tracer

_ITEMS_SEARCHED = 8


def from_host(caller: str, data: Any, device: Device, dtype: DType | None = None) -> Tensor:
    """A snapshot of `data`, taken now. Lists of tensors are stacked, so nothing waits for them."""
    if (inner := first_tensor(data)) is not None:
        return _stacked(caller, data, inner.device, dtype).to_device(device)
    if (trace := tracer.get()) is not None:
        return trace.constant(lambda: from_host(caller, data, device, dtype))
    array = _as_array(caller, data, dtype)
    dtype = dtypes.supported(caller, array.dtype if dtype is None else dtype)
    snapshot = device._staging(array.shape, dtype)
    if snapshot is None:
        snapshot = CPU._empty(array.shape, dtype)
    snapshot[...] = array
    return adopt(snapshot) if device is CPU else adopt(snapshot).to_device(device)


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
    from aioflow.tensor import combining  # which needs this module

    parts = [x if type(x) is Tensor else from_host(caller, x, device, dtype) for x in data]
    parts = [
        x.to_device(device) if dtype is None else x.astype(dtype).to_device(device) for x in parts
    ]
    return combining.stack(parts)


def adopt(array: Array) -> Tensor:
    """A tensor that owns a C-contiguous NumPy array."""
    return Tensor._on(new_buffer(spec_of(array.shape, array.dtype, CPU), array))


def share_host(data: Any, dtype: DType | None) -> Tensor:
    """A tensor on the very memory of `data`."""
    try:
        array = np.asarray(data, dtype=dtype, copy=False)
    except ValueError:
        raise ValueError(
            f"asarray: copy=False, but this {type(data).__name__} cannot be used without a copy"
        ) from None
    if dtypes.supported("asarray", array.dtype) != array.dtype or not array.flags.aligned:
        raise ValueError("asarray: copy=False, but byte-swapped or misaligned data needs a copy")
    spec = spec_of(array.shape, array.dtype, CPU)
    buffer = new_buffer(spec, array.view())
    buffer.shared = True
    tensor = Tensor._on(buffer)
    if not (array.flags.c_contiguous and array.flags.writeable):
        buffer.array, layout = _span(array)
        writable = array.flags.writeable and not layout.repeats_elements
        tensor._view = View(buffer, layout, writable=writable)
    return tensor


def _as_array(caller: str, data: Any, dtype: DType | None) -> Array:
    if isinstance(data, np.ma.MaskedArray):
        raise TypeError(f"{caller}: tensors have no mask; pass the array's filled() values")
    if not isinstance(data, (np.ndarray, np.generic)):
        if data is None or isinstance(data, (str, dict, set)):
            raise TypeError(
                f"{caller}: expected a tensor, array or number, not {type(data).__name__}"
            )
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
    span = np.lib.stride_tricks.as_strided(lowest, (length,), (array.itemsize,))
    return span, Layout(-sum(each for each in reach if each < 0), array.shape, strides)
