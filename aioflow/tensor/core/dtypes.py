"""The element types. They are NumPy's, on every device."""

from __future__ import annotations

from typing import Any

import numpy as np

from aioflow.devices.interface import DType

bool = np.dtype(np.bool_)
int8 = np.dtype(np.int8)
int16 = np.dtype(np.int16)
int32 = np.dtype(np.int32)
int64 = np.dtype(np.int64)
uint8 = np.dtype(np.uint8)
uint16 = np.dtype(np.uint16)
uint32 = np.dtype(np.uint32)
uint64 = np.dtype(np.uint64)
float16 = np.dtype(np.float16)
float32 = np.dtype(np.float32)
float64 = np.dtype(np.float64)
complex64 = np.dtype(np.complex64)
complex128 = np.dtype(np.complex128)

_INTEGERS = (int8, int16, int32, int64, uint8, uint16, uint32, uint64)
ALL: tuple[DType, ...] = (bool, *_INTEGERS, float16, float32, float64, complex64, complex128)
_BY_LAYOUT = {(dtype.kind, dtype.itemsize): dtype for dtype in ALL}


def supported(caller: str, dtype: Any) -> DType:
    """`dtype` as one of the above, in this machine's byte order."""
    try:
        given = dtype if isinstance(dtype, np.dtype) else np.dtype(dtype)
        return _BY_LAYOUT[given.kind, given.itemsize]
    except (TypeError, KeyError):
        raise TypeError(f"{caller}: tensors hold booleans and numbers, not {dtype!s}") from None
