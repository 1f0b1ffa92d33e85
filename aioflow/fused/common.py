"""What the fused ops share: their checks, their precision, and blocks on the CPU."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from aioflow.devices.cuda import kernels
from aioflow.devices.interface import Array, DType, Shape
from aioflow.runtime import parallel_for, type_name

# The type that each supported dtype is computed in.
COMPUTE_DTYPES: dict[DType, DType] = {
    np.dtype(np.float16): np.dtype(np.float32),
    np.dtype(np.float32): np.dtype(np.float32),
    np.dtype(np.float64): np.dtype(np.float64),
}

_MIN_PARALLEL_PIECES = 8  # with fewer, contention for the GIL costs what a second core gains

ignore_float_errors = np.errstate(all="ignore")  # a GPU reports none either


def number(caller: str, name: str, value: Any, low: float = 0, high: float = math.inf) -> float:
    """`value` as a float, from `low` up to but not including `high`."""
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise TypeError(f"{caller}: {name} must be a number, not {type_name(value)}")
    if not low <= float(value) < high:
        bound = "finite" if high == math.inf else f"below {high:g}"
        raise ValueError(f"{caller}: {name} must be at least {low:g} and {bound}, not {value}")
    return float(value)


def same_float_dtype(first: Array, second: Array) -> DType:
    dtype: Any = getattr(first, "dtype", None)
    if dtype not in COMPUTE_DTYPES or not hasattr(second, "dtype") or dtype != second.dtype:
        raise TypeError  # `Op.plan` catches this, and raises one that names the op and the dtypes
    return dtype  # type: ignore[no-any-return]


def same_rows(first: Shape, second: Shape, columns: int) -> int:
    if first != second or first[1:] != (columns,):
        raise ValueError(f"expected two tensors of shape [n, {columns}], not {first} and {second}")
    return first[0]


def in_blocks(compute: Callable[[slice], object], length: int, block: int) -> None:
    """Call `compute` on slices of `block` rows, whose temporaries stay in the cache."""
    count = -(-length // block)
    run_pieces(lambda index: compute(slice(index * block, (index + 1) * block)), count)


def run_pieces(piece: Callable[[int], object], count: int) -> None:
    if count >= _MIN_PARALLEL_PIECES:
        parallel_for(piece, count)
    else:
        for index in range(count):
            piece(index)


@functools.cache
def kernel_for(dtype: DType, body: str, name: str) -> kernels.Kernel:
    """In `body`, arrays hold `T` and arithmetic is done in `Real`."""
    stored, working = kernels.C_TYPES[dtype.name], kernels.C_TYPES[COMPUTE_DTYPES[dtype].name]
    return kernels.Kernel(f"typedef {stored} T;\ntypedef {working} Real;\n{body}", name)
