"""Large elementwise ops, in pieces over the cores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aioflow.devices.cpu.splitting import axis_to_split, split_axis
from aioflow.devices.interface import Array
from aioflow.runtime import get_options, parallel_for

SPLIT_ELEMENTS = 1 << 18  # waking a thread costs about what this many additions do
_PIECES_PER_CORE = 4  # so that a thread that joins late still gets a share


def map_in_pieces(function: Callable[..., object], inputs: Sequence[Any], out: Array) -> None:
    cores = get_options().cores
    if cores == 1:
        function(*inputs, out=out)
        return
    pieces = min(2 * out.size // SPLIT_ELEMENTS, _PIECES_PER_CORE * cores)
    axis = axis_to_split(out.shape, pieces, range(out.ndim))
    parts = split_axis(axis, out.shape[axis], pieces)
    spread = [
        _broadcast_input(each, out) if isinstance(each, np.ndarray) else each for each in inputs
    ]

    def piece(index: int) -> None:
        part = parts[index]
        function(*[x[part] if isinstance(x, np.ndarray) else x for x in spread], out=out[part])

    parallel_for(piece, len(parts))


def _broadcast_input(array: Array, out: Array) -> Array:
    """`array` broadcast to `out`; a copy if another thread's piece of `out` could overwrite it."""
    if array is not out and np.may_share_memory(array, out):
        same_elements = array.__array_interface__ == out.__array_interface__
        if not same_elements:
            array = array.copy()
    return array if array.shape == out.shape else np.broadcast_to(array, out.shape)
