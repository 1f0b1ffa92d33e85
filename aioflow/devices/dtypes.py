"""bfloat16, which NumPy lacks and ml_dtypes adds, and how to recognise it without that import."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

DType = np.dtype[Any]


@functools.cache
def load_bfloat16() -> DType:
    """The dtype. It is imported on first use, since ml_dtypes 0.7 takes 0.7 s to import."""
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(dtype: DType | None) -> bool:
    return dtype is not None and dtype.kind == "V" and dtype.type.__name__ == "bfloat16"


def is_half(dtype: DType | None) -> bool:
    """Whether it is one of the 16-bit floats, which are computed as float32."""
    return dtype is not None and (dtype.char == "e" or is_bfloat16(dtype))


def kind_of(dtype: DType) -> str:
    """`dtype.kind`, except that bfloat16 is a float. NumPy calls it "V", for raw bytes."""
    return "f" if is_bfloat16(dtype) else dtype.kind


def dtype_to_text(dtype: DType) -> str:
    """A name for it in another process. `dtype.str` is the same for all dtypes that NumPy lacks."""
    return "bfloat16" if is_bfloat16(dtype) else dtype.str


def dtype_from_text(text: str) -> DType:
    return load_bfloat16() if text == "bfloat16" else np.dtype(text)
