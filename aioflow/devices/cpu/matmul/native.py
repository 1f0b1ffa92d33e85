"""Runs the kernels of `llvm.py`, if the `native` extra is installed.

BLAS first copies a matrix into its own layout, which for a few rows takes longer than the product,
and it has no 16-bit floats.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from aioflow.devices.cpu import jit, memory
from aioflow.devices.cpu.matmul import llvm
from aioflow.devices.interface import Array, DType, Shape
from aioflow.runtime import get_options, holding_lock, parallel_for

# For more rows BLAS is as fast, even after widening a matrix of 16 bits.
MOST_FLOAT32_ROWS, MOST_ROWS = 16, 48
SHORTEST_SIDE = 32  # of the matrix; a whole number of tiles, for vectors of any width

_FLOAT32 = np.dtype(np.float32)
_BYTES_PER_NANOSECOND, _PRODUCTS_PER_NANOSECOND = 20, 32  # on one core
_NANOSECONDS_PER_THREAD = 50_000  # less is over before another thread has woken
_CAST_ELEMENTS = 1 << 20  # in one call, which keeps the GIL for under a millisecond
_MOST_FLOAT32_ROWS_BY_ROW = 8
_PADDING = 32
_CHUNK_COLUMNS = 96
_WIDEST_CHUNK = 1024  # where rows are contiguous: its sums stay in the cache


class _Kernels(NamedTuple):
    product: Callable[..., object]
    widen: Callable[..., object] | None
    narrow: Callable[..., object] | None


# By the matrix's dtype; None if llvmlite failed. Written under `jit.lock`, and never emptied.
_compiled: dict[DType, _Kernels | None] = {}
on_compiled: list[Callable[[], object]] = []


def is_enabled() -> bool:
    return get_options().native and jit.is_installed()


def needs_compiling(dtype: DType) -> bool:
    return dtype not in _compiled and is_enabled()


def is_ready(dtype: DType) -> bool:
    return _compiled.get(dtype) is not None and is_enabled()


def nanoseconds(rows: int, elements: int, itemsize: int) -> int:
    """Roughly how long one core takes for `rows` rows and a matrix of this many elements."""
    reading = elements * itemsize // _BYTES_PER_NANOSECOND
    return max(reading, rows * elements // _PRODUCTS_PER_NANOSECOND)


def multiply(x: Array, matrix: Array, out: Array) -> bool:
    """`out = x @ matrix` in two dimensions; False if it cannot be done here.

    Reading the matrix empties the processor's caches, after which Python runs several times as
    slowly. So all that depends only on the layout is worked out once.
    """
    plan = _plan(x.shape, matrix.shape, matrix.strides, matrix.dtype)
    if plan is None or not matrix.flags.aligned or (kernels := kernels_for(plan.dtype)) is None:
        return False
    numbers, shape, work, dtype = plan
    by_column, rows, depth, whole, stride, width, _ = numbers
    if x.dtype != _FLOAT32 or not x.flags.carray:
        x, given = np.empty(x.shape, _FLOAT32), x
        if given.dtype == dtype and kernels.widen and given.flags.carray:
            kernels.widen(1, x.size, 0, 0, given, x)
        else:
            copy(given, x)
    sums, packed = out, width == shape[1] and out.flags.carray
    if out.dtype != _FLOAT32 or not packed:
        sums = memory.empty((rows, width), _FLOAT32)
    if not by_column:
        sums.fill(0)
    product, counter = kernels.product, np.zeros(1, np.int64)
    threads = 1 if work < 2 or holding_lock() else min(work, get_options().cores)
    if threads == 1:
        product(*numbers, x, matrix, sums, counter)
    else:
        if not by_column:
            numbers = (*numbers[:-1], _chunk_of_rows(whole, threads))
        parallel_for(lambda _: product(*numbers, x, matrix, sums, counter), threads)
    if whole < shape[1]:  # a last tile, which overlaps the one before
        tile = SHORTEST_SIDE
        last, counter[0] = np.zeros((rows, tile), _FLOAT32), 0
        product(0, rows, depth, tile, stride, tile, tile, x, matrix[:, -tile:], last, counter)
        sums[:, -tile:] = last
    if packed and out.dtype == dtype and kernels.narrow and out.size <= _CAST_ELEMENTS:
        kernels.narrow(1, out.size, 0, 0, sums, out)
    elif sums is not out:
        copy(sums[:, : shape[1]], out)
    return True


class _Plan(NamedTuple):
    numbers: tuple[int, ...]  # the arguments of `llvm.product`, for one thread
    shape: Shape  # of the result
    threads: int  # the most that are worth waking
    dtype: DType


@functools.lru_cache(maxsize=256)
def _plan(x_shape: Shape, shape: Shape, strides: Shape, dtype: DType) -> _Plan | None:
    (rows, depth), columns, size = x_shape, shape[1], dtype.itemsize
    by_column = strides[0] == size
    whole, width, chunk = columns, columns, _CHUNK_COLUMNS
    if not by_column:
        blas_is_faster = dtype == _FLOAT32 and not 1 < rows <= _MOST_FLOAT32_ROWS_BY_ROW
        if blas_is_faster or strides[1] != size:
            return None
        whole -= columns % SHORTEST_SIDE
        chunk = _chunk_of_rows(whole, 1)
        if rows > 4 and columns % 256 == 0:
            width += _PADDING  # rows a multiple of 1 KiB apart compete for a few sets of the cache
    numbers = by_column, rows, depth, whole, strides[by_column] // size, width, chunk
    threads = nanoseconds(rows, depth * columns, size) // _NANOSECONDS_PER_THREAD
    return _Plan(numbers, (rows, columns), threads, dtype)


def _chunk_of_rows(columns: int, threads: int) -> int:
    """How many columns to take at a time where rows are contiguous: as many as can be."""
    chunks = threads * math.ceil(columns / (threads * _WIDEST_CHUNK))
    return math.ceil(columns / (chunks * SHORTEST_SIDE)) * SHORTEST_SIDE


def copy(source: Array, target: Array) -> None:
    """`target[...] = source`, up to twenty times as fast between float32 and a 16-bit float whose
    kernels are compiled. The values are the same either way."""
    widening = target.dtype == _FLOAT32
    half, wide = (source, target) if widening else (target, source)
    kernels = _compiled.get(half.dtype)
    cast = kernels and (kernels.widen if widening else kernels.narrow)
    if cast and wide.dtype == _FLOAT32 and source.ndim == 2 and source.flags.aligned:
        if source.strides[0] == source.itemsize and target.strides[0] == target.itemsize:
            source, target = source.T, target.T
        rows, columns = source.shape
        contiguous = (source.strides[1], target.strides[1]) == (source.itemsize, target.itemsize)
        if contiguous and columns >= SHORTEST_SIDE:
            strides = source.strides[0] // source.itemsize, target.strides[0] // target.itemsize
            step = max(_CAST_ELEMENTS // columns, 1)
            for top in range(0, rows, step):
                cast(min(step, rows - top), columns, *strides, source[top:], target[top:])
            return
    target[...] = source


def kernels_for(dtype: DType) -> _Kernels | None:
    """Compiles them on first use, in about 0.1 s, but never in a caller, whose loop would wait."""
    if not is_enabled():
        return None
    if dtype not in _compiled and not holding_lock():
        _compile(dtype)
    return _compiled.get(dtype)


def _compile(dtype: DType) -> None:
    with jit.lock:
        if dtype in _compiled:
            return
        try:
            lanes = jit.vector_bytes() // 4
            product = jit.function(llvm.product(dtype, lanes), 7, 4, keeps_gil=False)
            casts: list[Any] = [None, None]
            if dtype != _FLOAT32:
                texts = llvm.cast(dtype, _FLOAT32, lanes), llvm.cast(_FLOAT32, dtype, lanes)
                casts = [jit.function(text, 4, 2, keeps_gil=True) for text in texts]
            _compiled[dtype] = _Kernels(product, *casts)
        except jit.Unavailable as error:
            _compiled[dtype] = None
            warnings.warn(
                f"products of {dtype} will use NumPy alone, since llvmlite failed: {error}. "
                "Set AIOFLOW_NATIVE=0 to choose that",
                RuntimeWarning,
                stacklevel=1,
            )
    for callback in on_compiled:
        callback()
