"""Functions that make arrays, or views of them."""

import math

import numpy as np

from .._machine import copies
from ..cuda import get_current_stream, pinned_memory, runtime
from . import elementwise, interchange, transfers
from .array import ndarray, require_array, supported


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def empty_like(prototype, dtype=None, order="K", subok=None, shape=None):
    dtype = prototype.dtype if dtype is None else dtype
    flags = prototype.flags
    if order == "K" and shape is None and not flags.forc:
        axes = sorted(range(prototype.ndim), key=lambda axis: -abs(prototype.strides[axis]))
        packed = ndarray([prototype.shape[axis] for axis in axes], dtype)
        return ndarray(
            prototype.shape, dtype, packed.data, np.take(packed.strides, np.argsort(axes))
        )
    if order in "KA":
        order = "F" if flags.f_contiguous and not flags.c_contiguous else "C"
    return ndarray(prototype.shape if shape is None else shape, dtype, order=order)


def _filled(array, value):
    transfers.copyto(array, value, "unsafe")
    return array


def full(shape, fill_value, dtype=None, order="C"):
    if dtype is None:
        dtype = (fill_value if isinstance(fill_value, ndarray) else np.array(fill_value)).dtype
    return _filled(empty(shape, dtype, order), fill_value)


def zeros(shape, dtype=float, order="C"):
    return _filled(empty(shape, dtype, order), 0)


def ones(shape, dtype=float, order="C"):
    return _filled(empty(shape, dtype, order), 1)


def full_like(a, fill_value, dtype=None, order="K", subok=None, shape=None):
    return _filled(empty_like(a, dtype, order, subok, shape), fill_value)


def zeros_like(a, dtype=None, order="K", subok=None, shape=None):
    return full_like(a, 0, dtype, order, subok, shape)


def ones_like(a, dtype=None, order="K", subok=None, shape=None):
    return full_like(a, 1, dtype, order, subok, shape)


def _generated(name, values):
    return elementwise.launch(name, lambda: values, (), ndarray(values.shape, values.dtype))


def arange(start, stop=None, step=1, dtype=None):
    if dtype is None:
        floating = any(np.dtype(type(each)).kind == "f" for each in (start, stop, step))
        dtype = float if floating else int
    if stop is None:
        start, stop = 0, start
    dtype, step = np.dtype(dtype), 1 if step is None else step
    size = max(0, math.ceil((stop - start) / step))
    if dtype.kind == "b":
        if size > 2:
            raise TypeError("arange() is only supported for booleans up to length 2")
        return array([start, start - step][:size], dtype)
    if not size:
        return empty(0, dtype)
    # CuPy casts the step itself, where NumPy casts the first two values and subtracts them.
    first, step = dtype.type(start), dtype.type(step)
    working = np.float32 if dtype == np.float16 else dtype
    with np.errstate(all="ignore"):
        return _generated("arange", (first + np.arange(size).astype(working) * step).astype(dtype))


def linspace(start, stop, num=50, endpoint=True, *, dtype=None):
    with np.errstate(all="ignore"):
        values = np.linspace(float(start), float(stop), num, endpoint, dtype=dtype)
    return _generated("linspace", values)


def eye(N, M=None, k=0, dtype=float, order="C"):
    return _generated("eye", np.eye(N, M, k, dtype)).astype(dtype, order, copy=False)


def array(obj, dtype=None, copy=True, order="K", *, blocking=False):
    order = order or "K"
    if not isinstance(obj, ndarray) and hasattr(obj, "__cuda_array_interface__"):
        obj = interchange.adopt(obj)
    if not isinstance(obj, ndarray):
        if copy is False:
            raise ValueError("Unable to avoid copy while creating an array as requested.")
        return _from_host(obj, dtype, order, blocking)
    local = obj if obj.data.device_id == runtime.getDevice() else obj.copy(order)
    result = local.astype(obj.dtype if dtype is None else dtype, order, copy=copy and local is obj)
    if copy is False and result is not obj:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    return result


def _from_host(obj, dtype, order, blocking):
    host = np.asarray(obj, dtype)
    if order in "KA":
        order = "F" if host.flags.fnc else "C"
    host = np.asarray(host, supported(host.dtype.newbyteorder("=")), order)
    result = ndarray(host.shape, host.dtype, order=order)
    if not host.size:
        return result
    if transfers.is_pinned(host):
        result.set(host)
        pinned_memory._retain_until(get_current_stream().record(), host)
    else:
        copies.upload_staged(result._region(), host.copy())
    if blocking:
        get_current_stream().synchronize()
    return result


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    return array(a, dtype, copy, order, blocking=blocking)


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    if hasattr(a, "__cuda_array_interface__"):
        return (a if isinstance(a, ndarray) else array(a)).get(stream, order, out, blocking)
    if out is None:
        return np.asarray(a, order=order)
    out[...] = a
    return out


def ascontiguousarray(a, dtype=None):
    require_array(a, "a")
    result = a.astype(a.dtype if dtype is None else dtype, "C", copy=False)
    return result if result.ndim else result.reshape(1)


def broadcast_to(array, shape):
    require_array(array, "array")
    view = np.broadcast_to(array._view, shape)
    # Unlike NumPy's, CuPy's result can be written to.
    return array._derive(np.lib.stride_tricks.as_strided(array._view, view.shape, view.strides))


def may_share_memory(a, b, max_work=None):
    if max_work is not None:
        raise NotImplementedError("Only supported for `max_work` is `None`")
    require_array(a, "a")
    require_array(b, "b")
    return elementwise.may_share_bounds(a, b)


def shares_memory(a, b, max_work=None):
    if max_work == "MAY_SHARE_BOUNDS" or a is b:
        return may_share_memory(a, b)
    if max_work not in (None, "MAY_SHARE_EXACT"):
        raise NotImplementedError("Not supported for integer `max_work`.")
    # CuPy works this out on the device, so the host waits.
    return bool(full((), np.shares_memory(a._view, b._view)))
