"""Matrix products, in tiles over the cores with BLAS on one thread.

BLAS's own threads would compete with ours, spin after each call, and can hang a `fork`.
"""

from __future__ import annotations

import math

import numpy as np

from aioflow.devices.cpu import blas, gufuncs
from aioflow.devices.cpu.pieces import cut
from aioflow.devices.interface import Array
from aioflow.runtime import get_options, holding_lock, parallel_for

SERIAL_PRODUCTS = 1 << 19  # up to here BLAS uses one thread of its own accord, or nearly
_TILE_PRODUCTS = 1 << 22
_TILE_ELEMENTS = 1 << 18  # a thin product is bound by reading its operands


def multiply(left: Array, right: Array, out: Array) -> None:
    products = out.size * left.shape[-1]
    if products <= SERIAL_PRODUCTS or holding_lock():  # in the caller, BLAS is left as it is
        np.matmul(left, right, out=out)
        return
    worth = max(products // _TILE_PRODUCTS, (left.size + right.size) // _TILE_ELEMENTS)
    with blas.one_thread():
        if left.ndim == 1:
            left, out = left[None], out[..., None, :] if right.ndim > 1 else out[None]
        if right.ndim == 1:
            right, out = right[:, None], out[..., None]
        if right.ndim == 2 and left.flags.c_contiguous:  # one tall product beats many small ones
            left, out = left.reshape(-1, left.shape[-1]), out.reshape(-1, out.shape[-1])
        tiles = _tiles(left, right, out, min(worth, get_options().cores))
        if len(tiles) == 1:
            _product(left, right, out)
        else:
            parallel_for(lambda index: _product(*tiles[index]), len(tiles))


def _product(left: Array, right: Array, out: Array) -> None:
    if gufuncs.keeps_gil(out) and out.size * left.shape[-1] >= gufuncs.LEAST_PRODUCTS:
        operands = [each.astype(out.dtype, copy=False) for each in (left, right)]
        if gufuncs.run(np.matmul, operands, [out]) and (
            "raise" not in np.geterr().values() or np.isfinite(out).all()
        ):
            return
    np.matmul(left, right, out=out)


def _tiles(left: Array, right: Array, out: Array, count: int) -> list[tuple[Array, Array, Array]]:
    if count < 2:
        return [(left, right, out)]
    *batch, rows, columns = out.shape
    if batch and max(batch) >= count:
        axis = batch.index(max(batch))
        left = np.broadcast_to(left, (*batch, *left.shape[-2:]))
        right = np.broadcast_to(right, (*batch, *right.shape[-2:]))
        return [(left[part], right[part], out[part]) for part in cut(axis, batch[axis], count)]
    # Each tile packs its own rows and columns, so the squarest tiles repeat the least.
    down = min(
        (each for each in range(1, count + 1) if count % each == 0),
        key=lambda each: math.ceil(rows / each) + math.ceil(columns * each / count),
    )
    return [
        (left[..., row, :], right[..., column], out[..., row, column])
        for (row,) in cut(0, rows, down)
        for (column,) in cut(0, columns, count // down)
    ]
