"""Runs the kernels of `llvm.py`, if the `native` extra is installed.

BLAS first copies a matrix into its own layout, which for a few rows takes longer than the product,
and it has no 16-bit floats.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from aioflow.devices.cpu import jit, memory
from aioflow.devices.cpu.matmul import llvm
from aioflow.devices.interface import Array, DType
from aioflow.runtime import get_options, holding_lock, parallel_for

# For more rows BLAS is as fast, even after widening a matrix of 16 bits.
MOST_FLOAT32_ROWS, MOST_ROWS = 16, 48
SHORTEST_SIDE = 32  # of the matrix: a tile of the widest vectors

_FLOAT32 = np.dtype(np.float32)
_BYTES_PER_NANOSECOND, _PRODUCTS_PER_NANOSECOND = 20, 32  # on one core
_NANOSECONDS_PER_THREAD = 50_000  # less is over before another thread has woken
_CAST_ELEMENTS = 1 << 20  # in one call, which keeps the GIL for under a millisecond
_MOST_FLOAT32_ROWS_BY_ROW = 8
_PADDING = 32
_CHUNK_COLUMNS = 96
_WIDEST_CHUNK = 1024  # where rows are contiguous: its sums stay in the cache


class _Kernels(NamedTuple):
    lanes: int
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
    """`out = x @ matrix` in two dimensions; False if it cannot be done here."""
    (rows, depth), columns, size = x.shape, matrix.shape[1], matrix.itemsize
    by_column = matrix.strides[0] == size
    if not (by_column or matrix.strides[1] == size) or not matrix.flags.aligned:
        return False
    if not by_column and matrix.dtype == _FLOAT32 and not 1 < rows <= _MOST_FLOAT32_ROWS_BY_ROW:
        return False  # BLAS is faster
    if (kernels := kernels_for(matrix.dtype)) is None:
        return False
    if x.dtype != _FLOAT32 or not x.flags.carray:
        x = _packed(x)
    # Rows that are a multiple of 1 KiB apart would compete for a few sets of the cache.
    width = columns + _PADDING * (not by_column and rows > 4 and columns % 256 == 0)
    sums = out
    if out.dtype != _FLOAT32 or not out.flags.carray or width > columns:
        sums = memory.empty((rows, width), _FLOAT32)[:, :columns]
    work = nanoseconds(rows, matrix.size, size) // _NANOSECONDS_PER_THREAD
    threads = 1 if work < 2 or holding_lock() else min(work, get_options().cores)
    whole, chunk = columns, _CHUNK_COLUMNS
    if not by_column:
        tile = llvm.TILE_VECTORS * kernels.lanes
        whole -= columns % tile
        chunks = threads * math.ceil(whole / (threads * _WIDEST_CHUNK))
        chunk = math.ceil(whole / (chunks * tile)) * tile
        sums.fill(0)
    stride, counter = matrix.strides[by_column] // size, np.zeros(1, np.int64)
    product = kernels.product
    arguments = by_column, rows, depth, whole, stride, width, chunk, x, matrix, sums, counter
    if threads == 1:
        product(*arguments)
    else:
        parallel_for(lambda _: product(*arguments), threads)
    if whole < columns:  # a last tile, which overlaps the one before
        last = np.zeros((rows, tile), _FLOAT32)
        counter[0] = 0
        product(0, rows, depth, tile, stride, tile, tile, x, matrix[:, -tile:], last, counter)
        sums[:, -tile:] = last
    if sums is not out:
        copy(sums, out)
    return True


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


def _packed(x: Array) -> Array:
    packed = np.empty(x.shape, _FLOAT32)
    copy(x, packed)
    return packed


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
            _compiled[dtype] = _Kernels(lanes, product, *casts)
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
