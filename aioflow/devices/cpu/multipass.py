"""Runs ops that pass over their data several times on cache-sized blocks, in parallel."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from aioflow.devices.interface import Array, DType, Shape
from aioflow.runtime import parallel_for

# Each NumPy call must reacquire the GIL, which for smaller blocks costs more than the cache saves.
_BLOCK_BYTES = 1 << 20
_LONGEST_SHORT_ROW = 4096  # beyond it, pairwise summation rounds better
_ROW = 1024
FEWEST_SUMMED_BY_ROWS = 1 << 16


def map_blocks(
    function: Callable[[Array, Array], object], x: Array, out: Array, whole: Shape
) -> None:
    elements = _BLOCK_BYTES // max(x.itemsize, out.itemsize)
    if x.size <= elements:
        function(x, out)
        return
    parts = _blocks(x.shape, whole, elements)
    parallel_for(lambda index: function(x[parts[index]], out[parts[index]]), len(parts))


@functools.lru_cache(maxsize=64)
def _blocks(shape: Shape, whole: Shape, elements: int) -> list[tuple[slice, ...]]:
    """Keys for parts of about this many elements. They depend on the shape alone."""
    size, cuts = math.prod(shape), []
    for axis, length in enumerate(shape):
        count = 1 if axis in whole else min(-(-size // elements), length)
        step = -(-length // count)
        cuts.append([slice(start, start + step) for start in range(0, length, step)])
        if count > 1:
            size = size // length if step == 1 else elements
    return list(itertools.product(*cuts))


def has_short_rows(x: Array, axes: Shape) -> bool:
    return axes == (x.ndim - 1,) and x.shape[-1] <= _LONGEST_SHORT_ROW


def sum_rows(x: Array, *, squares: bool) -> Array:
    """As dot products, which take half the time of `sum` and need no array of squares."""
    return np.vecdot(x, x if squares else _ones(x.dtype)[: x.shape[-1]])[..., None]


def sum_by_rows(x: Array, axes: Shape) -> Array | None:
    """The sum of a large array over its last axes, keeping them; None if this is no quicker."""
    if x.size < FEWEST_SUMMED_BY_ROWS or x.dtype.char not in "fd" or not x.flags.c_contiguous:
        return None
    if len(axes) == x.ndim:
        flat, whole = x.reshape(-1), x.size - x.size % _ROW
        total = np.add.reduce(sum_rows(flat[:whole].reshape(-1, _ROW), squares=False), None)
        if whole < x.size:
            total += np.add.reduce(flat[whole:])
        return np.array(total, ndmin=x.ndim)
    return sum_rows(x, squares=False) if has_short_rows(x, axes) else None


@functools.cache
def _ones(dtype: DType) -> Array:
    return np.ones(_LONGEST_SHORT_ROW, dtype)
