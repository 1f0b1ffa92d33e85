"""Products through BLAS on one thread, a block at a time.

16-bit floats are widened block by block, so no float32 copy of a large matrix is ever made.
"""

from __future__ import annotations

import numpy as np

from aioflow.devices.cpu import gufuncs, memory
from aioflow.devices.cpu.matmul import native
from aioflow.devices.dtypes import is_bfloat16, is_half
from aioflow.devices.interface import Array

LARGE_MATRIX = 1 << 16  # elements

_FLOAT32 = np.dtype(np.float32)
_WIDENED_ELEMENTS = 1 << 18
_WIDENED_SIDE = 512  # of a block of the result, which makes the cost of widening negligible
_FEWEST_SHIFTED = 1 << 14
_CACHED_ELEMENTS = 1 << 16
_MOST_ROWS_ONE_BY_ONE = 4


def widens(left: Array, right: Array, out: Array) -> bool:
    """Whether it is computed as float32 from operands of 16 bits."""
    return is_half(out.dtype) or (
        out.dtype == _FLOAT32 and (is_half(left.dtype) or is_half(right.dtype))
    )


def multiply(left: Array, right: Array, out: Array) -> None:
    """For arrays of two or more dimensions."""
    if not widens(left, right, out):
        _product(left, right, out)
    elif max(left.size, right.size, out.size) <= _WIDENED_ELEMENTS:
        _store_product(_widened(left), _widened(right), out)
    elif out.ndim > 2:
        _by_batch(left, right, out)
    elif left.size > right.size:
        _by_block(right.T, left.T, out.T)
    else:
        _by_block(left, right, out)


def _by_batch(left: Array, right: Array, out: Array) -> None:
    count = len(out)
    left, right = (each[(None,) * (out.ndim - each.ndim)] for each in (left, right))
    step = count * _WIDENED_ELEMENTS // max(left.size, right.size, out.size)
    for start in range(0, count, step or 1):
        part = slice(start, start + step) if step else start
        whole = slice(None) if step else 0  # of an operand that broadcasts
        multiply(*[each[part if len(each) > 1 else whole] for each in (left, right, out)])


def _by_block(left: Array, right: Array, out: Array) -> None:
    (rows, depth), columns = left.shape, right.shape[1]
    width = max(_WIDENED_ELEMENTS // max(depth, min(rows, _WIDENED_SIDE)), min(rows, _WIDENED_SIDE))
    for top in range(0, rows, _WIDENED_SIDE):
        band = slice(top, top + _WIDENED_SIDE)
        x = _widened(left[band])
        for start in range(0, columns, width):
            part = slice(start, start + width)
            _store_product(x, _widened(right[:, part]), out[band, part])


def _widened(x: Array) -> Array:
    """`x` as float32, with its matrices in the layout that they have."""
    if x.dtype == _FLOAT32:
        return x
    if abs(x.strides[-2]) < abs(x.strides[-1]):
        return _widened(x.mT).mT
    wide = memory.empty(x.shape, _FLOAT32)
    if x.size >= _FEWEST_SHIFTED and is_half(x.dtype) and not native.is_ready(x.dtype):
        _widen_by_shifting(x, wide)
    elif x.flags.c_contiguous:
        native.copy(x.reshape(1, -1), wide.reshape(1, -1))
    else:
        native.copy(x, wide)
    return wide


def _widen_by_shifting(x: Array, wide: Array) -> None:
    """NumPy has vector instructions for these steps and none for the cast, so they are faster."""
    bits = wide.view(np.int32)
    bits[...] = x.view(np.int16)
    if is_bfloat16(x.dtype):
        bits <<= 16
        return
    bits <<= 13
    bits &= ~0x70000000  # the copies of the sign
    wide *= 2.0**112  # the difference between the exponents' biases
    if max(wide.max(), -wide.min()) >= 1 << 16:  # there was an infinity or a NaN
        wide[...] = x


def _store_product(left: Array, right: Array, out: Array) -> None:
    if out.dtype == _FLOAT32:
        _product(left, right, out)
        return
    transposed = abs(out.strides[-2]) < abs(out.strides[-1])
    sums = memory.empty(out.mT.shape if transposed else out.shape, _FLOAT32)
    sums = sums.mT if transposed else sums
    _product(left, right, sums)
    native.copy(sums, out)
    if must_report(out):
        out[...] = sums


def _product(left: Array, right: Array, out: Array) -> None:
    if out.ndim == 2 and left.dtype == right.dtype == _FLOAT32:
        few = 1 < min(out.shape) <= _MOST_ROWS_ONE_BY_ONE
        if few and max(left.size, right.size) >= LARGE_MATRIX:
            x, matrix, sums = (
                (left, right, out) if len(out) <= len(out.T) else (right.T, left.T, out.T)
            )
            if _row_by_row(x, matrix, sums):
                return
    if gufuncs.keeps_gil(out) and out.size * left.shape[-1] >= gufuncs.LEAST_PRODUCTS:
        operands = [each.astype(out.dtype, copy=False) for each in (left, right)]
        if gufuncs.run(np.matmul, operands, [out]) and not must_report(out):
            return
    np.matmul(left, right, out=out)


def _row_by_row(x: Array, matrix: Array, out: Array) -> bool:
    """Each row times each block of the matrix, while that is in the cache. Unlike a product of
    matrices, BLAS does this without copying the block, which saves a third for two rows."""
    (rows, depth), columns = x.shape, matrix.shape[1]
    if gufuncs.keeps_gil(out):
        return False
    x = np.ascontiguousarray(x)
    if matrix.strides[0] == matrix.itemsize and (width := _CACHED_ELEMENTS // depth) >= 8:
        whole = columns - columns % width
        blocks = matrix.T[:whole].reshape(-1, 1, width, depth)
        sums = np.matmul(blocks, x[:, :, None])
        out[:, :whole] = sums.swapaxes(0, 1).reshape(rows, whole)
        np.matmul(x, matrix[:, whole:], out=out[:, whole:])
    elif matrix.strides[1] == matrix.itemsize and (height := _CACHED_ELEMENTS // columns) >= 16:
        whole = depth - depth % height
        parts = x[:, :whole].reshape(rows, -1, 1, height).swapaxes(0, 1)
        sums = np.matmul(parts, matrix[:whole].reshape(-1, 1, height, columns))
        np.add(sums.sum(0)[:, 0], x[:, whole:] @ matrix[whole:], out=out)
    else:
        return False
    return True


def must_report(out: Array) -> bool:
    """Whether NumPy has to repeat a product whose floating-point errors went unreported."""
    return "raise" in np.geterr().values() and not np.isfinite(out).all()
