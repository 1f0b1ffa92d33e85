"""The element types, on every device: NumPy's, and bfloat16 from ml_dtypes."""

from __future__ import annotations

from typing import Any

import numpy as np

from aioflow.devices.dtypes import DType, is_bfloat16, load_bfloat16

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
        if given.kind == "V" and is_bfloat16(given) and given.isnative:
            return load_bfloat16()
        return _BY_LAYOUT[given.kind, given.itemsize]
    except (TypeError, KeyError):
        if isinstance(dtype, str) and dtype == "bfloat16":  # NumPy learns the name from ml_dtypes
            return load_bfloat16()
        raise TypeError(f"{caller}: tensors hold booleans and numbers, not {dtype!s}") from None


def promote(*given: Any) -> DType:
    """`np.result_type` of dtypes and Python numbers. bfloat16 promotes as float16 does, and the two
    together make float32."""
    found = [each for each in given if isinstance(each, np.dtype)]
    if not any(map(is_bfloat16, found)):
        return np.result_type(*given)
    stand_in = float32 if float16 in found else float16
    wide = np.result_type(
        *[stand_in if isinstance(x, np.dtype) and is_bfloat16(x) else x for x in given]
    )
    return load_bfloat16() if wide == float16 else wide


def float_info(dtype: DType) -> Any:
    """`np.finfo`."""
    if not is_bfloat16(dtype):
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def __getattr__(name: str) -> DType:
    """`bfloat16`, which is loaded on first use and so is not in `ALL`."""
    if name != "bfloat16":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return load_bfloat16()
