"""Matrix products, in tiles over the cores with BLAS on one thread.

BLAS's own threads would compete with ours, spin after each call, and can hang a `fork`. A few rows
times a large matrix go to `native`, if it is available, and all else to `blocked`.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from aioflow.devices.cpu import blas
from aioflow.devices.cpu.matmul import blocked, native
from aioflow.devices.cpu.splitting import split_axis
from aioflow.devices.dtypes import is_half
from aioflow.devices.interface import Array
from aioflow.runtime import HANDOVER_COST, get_options, holding_lock, parallel_for

Operand = Any  # an array, or anything else with its shape, size and dtype

_SERIAL_PRODUCTS = 1 << 19  # up to here BLAS uses one thread of its own accord, or nearly
_UNWIDENED_PRODUCTS = 1 << 10  # NumPy multiplies so few halves sooner than they are widened
_TILE_PRODUCTS = 1 << 22
_TILE_ELEMENTS = 1 << 18  # a thin product is bound by reading its operands
_LARGE_IN_A_BATCH = 1 << 18  # elements of a matrix that is worth a call of its own
_SLOWER_IN_NUMPY = {"f": 2, "E": 8, "e": 24}  # than in `native`, by the matrix's dtype
_FLOAT32 = np.dtype(np.float32)


def multiply(left: Array, right: Array, out: Array) -> None:
    if (few := _few_rows(left, right)) is not None:
        left, right, out = _as_matrices(left, right, out)
        if _multiply_few_rows(left, right, out, few) and not blocked.must_report(out):
            return
    elif is_one_call(left, right, out) or (holding_lock() and not is_special(left, right, out)):
        np.matmul(left, right, out=out)
        return
    else:
        left, right, out = _as_matrices(left, right, out)
    if holding_lock():  # in the caller there are no other threads, and BLAS is left as it is
        blocked.multiply(left, right, out)
        return
    for each in (left, right):
        if is_half(each.dtype) and each.size >= _TILE_ELEMENTS:
            native.kernels_for(each.dtype)  # for their casts
    products = out.size * left.shape[-1]
    worth = max(products // _TILE_PRODUCTS, (left.size + right.size) // _TILE_ELEMENTS)
    with blas.one_thread():
        tiles = _tiles(left, right, out, min(worth, get_options().cores))
        if len(tiles) == 1:
            blocked.multiply(left, right, out)
        else:
            parallel_for(lambda index: blocked.multiply(*tiles[index]), len(tiles))


def is_one_call(left: Operand, right: Operand, out: Operand) -> bool:
    """Whether `multiply` would only call `np.matmul`."""
    return out.size * left.shape[-1] <= _SERIAL_PRODUCTS and not is_special(left, right, out)


def is_special(left: Operand, right: Operand, out: Operand) -> bool:
    """Whether it is done in another way than `np.matmul` would, even on one core."""
    if out.size * left.shape[-1] <= _UNWIDENED_PRODUCTS and left.dtype == right.dtype == out.dtype:
        return False
    return blocked.widens(left, right, out) or _few_rows(left, right) is not None


def few_rows_nanoseconds(left: Operand, right: Operand) -> int | None:
    """How long it takes, if it is a product of a few rows with a large matrix."""
    if (few := _few_rows(left, right)) is None:
        return None
    matrix = right if few.matrix_is_right else left
    time = native.nanoseconds(few.rows, matrix.size, matrix.dtype.itemsize)
    if native.needs_compiling(matrix.dtype):
        return time + HANDOVER_COST  # so that a stream does it, and no caller's loop
    return time if native.is_ready(matrix.dtype) else time * _SLOWER_IN_NUMPY[matrix.dtype.char]


class _FewRows(NamedTuple):
    rows: int
    matrix_is_right: bool


def _few_rows(left: Operand, right: Operand) -> _FewRows | None:
    if max(left.size, right.size) < blocked.LARGE_MATRIX or not (left.size and right.size):
        return None
    if not all(each.dtype == _FLOAT32 or is_half(each.dtype) for each in (left, right)):
        return None
    has_vector = len(left.shape) == 1 or len(right.shape) == 1
    if has_vector and left.dtype == right.dtype == _FLOAT32:
        return None  # BLAS does that well, and its users need not wait for a compiler
    depth, batched = left.shape[-1], len(right.shape) > 2
    rows = math.prod(left.shape[-2 if batched else 0 : -1])
    columns = right.shape[-1] if len(right.shape) > 1 else 1
    few, many = sorted((rows, columns))
    large = depth * many >= (_LARGE_IN_A_BATCH if batched else blocked.LARGE_MATRIX)
    if few > native.MOST_ROWS or min(depth, many) < native.SHORTEST_SIDE or not large:
        return None
    return _FewRows(few, rows <= columns)


def _as_matrices(left: Array, right: Array, out: Array) -> tuple[Array, Array, Array]:
    """With at least two axes each, and no batch where one tall product can stand for it."""
    if left.ndim == 1:
        left, out = left[None], out[..., None, :] if right.ndim > 1 else out[None]
    if right.ndim == 1:
        right, out = right[:, None], out[..., None]
    if left.ndim > 2 and right.ndim == 2 and (left.flags.c_contiguous or left.size < right.size):
        left, out = left.reshape(-1, left.shape[-1]), out.reshape(-1, out.shape[-1])
    return left, right, out


def _multiply_few_rows(left: Array, right: Array, out: Array, few: _FewRows) -> bool:
    if not few.matrix_is_right:
        left, right, out = right.mT, left.mT, out.mT
    if out.ndim == 2:
        return native.multiply(left, right, out)
    batch = out.shape[:-2]
    if right.shape[-1] < native.SHORTEST_SIDE:
        return False
    left, right = (np.broadcast_to(each, batch + each.shape[-2:]) for each in (left, right))
    return all(native.multiply(left[at], right[at], out[at]) for at in np.ndindex(batch))


def _tiles(left: Array, right: Array, out: Array, count: int) -> list[tuple[Array, Array, Array]]:
    if count < 2:
        return [(left, right, out)]
    *batch, rows, columns = out.shape
    if batch and max(batch) >= count:
        axis = batch.index(max(batch))
        left = np.broadcast_to(left, (*batch, *left.shape[-2:]))
        right = np.broadcast_to(right, (*batch, *right.shape[-2:]))
        return [
            (left[part], right[part], out[part]) for part in split_axis(axis, batch[axis], count)
        ]
    # Each tile packs its own rows and columns, so the squarest tiles repeat the least.
    down = min(
        (each for each in range(1, count + 1) if count % each == 0),
        key=lambda each: math.ceil(rows / each) + math.ceil(columns * each / count),
    )
    return [
        (left[..., row, :], right[..., column], out[..., row, column])
        for (row,) in split_axis(0, rows, down)
        for (column,) in split_axis(0, columns, count // down)
    ]
