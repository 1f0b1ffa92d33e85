"""Copies of whole arrays between the host and devices."""

import numpy as np

from ..cuda import Device, get_current_stream, runtime
from . import elementwise
from .array import ndarray


def download(array, stream, order, out, blocking):
    stream = stream or get_current_stream()  # of the current device, which may not be the array's
    if out is None:
        if order == "A":
            order = "F" if array.flags.f_contiguous else "C"
        out = np.empty(array.shape, array.dtype, order)
        if not array.size:
            return out
    _check_match(array, out)
    if not out.flags.forc:
        raise RuntimeError("`out` cannot be specified when copying to non-contiguous ndarray")
    with Device(array.data.device_id):
        if not _same_order(array, out):
            with stream:
                array = array.copy("C" if out.flags.c_contiguous else "F")
        array.data.copy_to_host_async(out.ctypes.data, array.nbytes, stream)
        # A copy to pageable memory has waited already.
        if blocking and (not array.size or is_pinned(out)):
            stream.synchronize()
    return out


def upload(array, source, stream):
    _check_match(array, source)
    if not array.flags.forc:
        raise RuntimeError("Cannot set to non-contiguous array")
    source = np.asarray(source, order="C" if array.flags.c_contiguous else "F")
    stream = stream or get_current_stream()
    with Device(array.data.device_id):
        array.data.copy_from_host_async(source.ctypes.data, array.nbytes, stream)


def is_pinned(host):
    return runtime.pointerGetAttributes(host.ctypes.data).type == runtime.memoryTypeHost


def copy_to_current_device(array, order):
    if array.data.device_id == runtime.getDevice():
        return array.astype(array.dtype, order)
    with array.device:
        source = array.astype(array.dtype, order, copy=False)
    if not source.flags.forc:
        raise NotImplementedError("CuPy cannot copy non-contiguous array between devices.")
    copied = ndarray(source.shape, source.dtype, order="C" if source.flags.c_contiguous else "F")
    copied.data.copy_from_device_async(source.data, source.nbytes)  # with no wait for its producer
    return copied


def copyto(dst, src, casting="same_kind"):
    if isinstance(src, np.ndarray):
        if src.size != 1:
            raise ValueError("non-scalar numpy.ndarray cannot be used for copyto")
        src = src.squeeze()[()]
    if np.isscalar(src):
        if type(src) in (bool, int, float, complex):
            np.copyto(np.empty((), dst.dtype), src, casting)
            casting = "unsafe"
        elementwise.apply("copy", np.asarray, (src,), dst, casting)
        return
    if not np.can_cast(src.dtype, dst.dtype, casting):
        raise TypeError(f"Cannot cast {src.dtype} to {dst.dtype} in {casting} casting mode")
    while src.ndim > dst.ndim and src.shape[0] == 1:
        src = src[0]
    if np.broadcast_shapes(src.shape, dst.shape) != dst.shape:
        raise ValueError(f"could not broadcast from shape {src.shape} into shape {dst.shape}")
    if _same_order(dst, src) and (dst.dtype, dst.size) == (src.dtype, src.size):
        dst.data.copy_from_device_async(src.data, src.nbytes)  # even if they overlap
        return
    with dst.device:
        elementwise.copy(src if src.device == dst.device else src.copy(), dst)


def _same_order(first, second):
    one, other = first.flags, second.flags
    return (one.c_contiguous and other.c_contiguous) or (one.f_contiguous and other.f_contiguous)


def _check_match(array, host):
    if not isinstance(host, np.ndarray):
        raise TypeError("Only numpy.ndarray can be copied to or from cupy.ndarray")
    if host.dtype != array.dtype:
        raise TypeError(f"dtype mismatch: {host.dtype} on the host, {array.dtype} on the device")
    if host.shape != array.shape:
        raise ValueError(f"Shape mismatch: {host.shape} on the host, {array.shape} on the device")
