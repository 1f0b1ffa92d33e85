"""DLPack and the CUDA array interface, each with its way of handing over between streams."""

import math
import warnings

import numpy as np

from ..cuda import Device, MemoryPointer, UnownedMemory, get_current_stream, runtime
from .array import ndarray

_DLPACK_CPU = 1
DLPACK_CUDA = 2


def _current_handle():
    return get_current_stream().ptr or runtime.streamLegacy


def _borrow(ptr, shape, dtype, strides, owner, device_id):
    memory = UnownedMemory(ptr, math.prod(shape) * dtype.itemsize, owner, device_id)
    return ndarray(shape, dtype, MemoryPointer(memory, 0), strides)


def describe(array):
    return {
        "shape": array.shape,
        "typestr": array.dtype.str,
        "descr": array.dtype.descr,
        "stream": _current_handle(),
        "version": 3,
        "strides": None if array.flags.c_contiguous else array.strides,
        "data": (array.data.ptr if array.size else 0, False),
    }


def adopt(owner):
    interface = owner.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ValueError("CuPy currently does not support masked arrays.")
    if interface.get("stream") is not None:
        runtime.streamSynchronize(interface["stream"])
    ptr, dtype = interface["data"][0], np.dtype(interface["typestr"])
    device_id = -1 if ptr else runtime.getDevice()
    return _borrow(ptr, interface["shape"], dtype, interface.get("strides"), owner, device_id)


class Capsule:
    """Stands in for a PyCapsule: it keeps its array alive, and can be consumed once."""

    def __init__(self, array):
        self._array = array

    def _consume(self):
        array, self._array = self._array, None
        if array is None:
            raise ValueError("A DLPack tensor object cannot be consumed multiple times")
        data = array.data
        return _borrow(data.ptr, array.shape, array.dtype, array.strides, array, data.device_id)


def export(array, stream, dl_device, copy):
    if dl_device == (_DLPACK_CPU, 0):
        if copy is False:
            raise ValueError("GPU memory cannot be exported to CPU without copy.")
        return array.get().__dlpack__()
    if dl_device not in (None, array.__dlpack_device__()):
        raise BufferError("unsupported device requested.")
    if copy:
        raise BufferError("copy=True only supported for copy to CPU.")
    if stream is not None and (not isinstance(stream, int) or stream < -1):
        raise ValueError(f"{stream} is not a valid stream for the DLPack protocol")
    if stream == 0:
        warnings.warn("Stream 0 violates the DLPack protocol", stacklevel=3)
    consumer = stream or runtime.streamLegacy
    if consumer not in (-1, _current_handle()):
        event = get_current_stream().record()
        runtime.streamWaitEvent(consumer, event.ptr)
    return Capsule(array)


def from_dlpack(array, *, device=None, copy=None):
    if device is not None:
        raise NotImplementedError("from_dlpack() does not support device yet.")
    if isinstance(array, Capsule):
        return array._consume()
    kind, device_id = array.__dlpack_device__()
    if kind == _DLPACK_CPU:
        raise TypeError("CPU arrays cannot be directly imported to CuPy.")
    if kind != DLPACK_CUDA:
        raise BufferError(f"Unsupported DLPack device type {kind}")
    with Device(device_id):
        try:
            capsule = array.__dlpack__(stream=_current_handle(), max_version=(1, 0), copy=copy)
        except TypeError:
            if copy is not None:
                raise
            capsule = array.__dlpack__(stream=_current_handle())
    return capsule._consume()
