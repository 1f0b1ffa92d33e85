"""DLPack between NumPy arrays and other libraries, for bfloat16 too.

NumPy refuses bfloat16, so on NumPy's side of the exchange the capsule's type is changed to uint16.
A capsule is made for one consumer, so nobody else sees the change.
"""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from aioflow.devices.dtypes import is_bfloat16, load_bfloat16
from aioflow.devices.interface import Array

_UINT, _BFLOAT = 1, 4  # DLDataTypeCode


class _Tensor(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _VersionedTensor(ctypes.Structure):
    """The start of a `DLManagedTensorVersioned`, in version 1."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def to_array(source: Any) -> Array:
    """`np.from_dlpack`."""
    try:
        return np.from_dlpack(source)
    except (BufferError, RuntimeError):  # any other cause is raised again below
        pass
    changed = []

    def export(**options: Any) -> Any:
        capsule = source.__dlpack__(**options)
        changed.append(_change_type(capsule, _BFLOAT, _UINT))
        return capsule

    exporter: Any = SimpleNamespace(__dlpack__=export, __dlpack_device__=source.__dlpack_device__)
    array = np.from_dlpack(exporter)
    return array.view(load_bfloat16()) if changed[-1] else array


def to_capsule(array: Array, **options: Any) -> Any:
    """`array.__dlpack__`."""
    if not is_bfloat16(array.dtype):
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _change_type(capsule, _UINT, _BFLOAT)
    return capsule


def is_torch_bfloat16(source: Any) -> bool:
    """Whether it is a torch tensor that `np.asarray` would refuse for its dtype."""
    return hasattr(source, "is_cuda") and str(source.dtype) == "torch.bfloat16"


def _change_type(capsule: Any, old: int, new: int) -> bool:
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        tensor = _Tensor.from_address(address)
    elif name == b"dltensor_versioned" and _VersionedTensor.from_address(address).version[0] == 1:
        tensor = _VersionedTensor.from_address(address).tensor
    else:
        return False
    if (tensor.code, tensor.bits) != (old, 16):
        return False
    tensor.code = new
    return True
