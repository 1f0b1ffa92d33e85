"""Ops of several passes, on blocks that stay in the cache, over the cores."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from aioflow.devices.interface import Array, DType, Shape
from aioflow.runtime import teamwork

# Every pass must win the GIL back, so smaller blocks lose more than a nearer cache gains.
_BLOCK_BYTES = 1 << 20
_LONGEST_SHORT_ROW = 4096  # beyond it, pairwise summation rounds better


def map_blocks(
    function: Callable[[Array, Array], object], x: Array, out: Array, whole: Shape
) -> None:
    elements = _BLOCK_BYTES // max(x.itemsize, out.itemsize)
    if x.size <= elements:
        function(x, out)
        return
    parts = _blocks(x.shape, whole, elements)
    teamwork.run_pieces(lambda index: function(x[parts[index]], out[parts[index]]), len(parts))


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


@functools.cache
def _ones(dtype: DType) -> Array:
    return np.ones(_LONGEST_SHORT_ROW, dtype)
