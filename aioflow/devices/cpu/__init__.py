"""The CPU back end: NumPy, with reused buffers and large ops split over the cores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aioflow.devices.cpu import blas, elementwise, matmul, memory, reductions
from aioflow.devices.interface import Array, Device, DType, Shape
from aioflow.runtime.lane import cpu_pool
from aioflow.runtime.ledger import hooks

__all__ = ["CPU"]


class Cpu(Device):
    name = "cpu"
    _xp = np
    _lane = cpu_pool

    def _empty(self, shape: Shape, dtype: DType) -> Array:
        return memory.empty(shape, dtype)

    def _view(self, base: Array, offset: int, shape: Shape, strides: Shape) -> Array:
        size = base.itemsize
        return np.ndarray(shape, base.dtype, base, offset * size, [step * size for step in strides])

    def _usage(self) -> str:
        return memory.usage()

    def _memory(self) -> tuple[int, int]:
        return memory.cache.leased_bytes, memory.cache.cached_bytes

    def _lend(self, array: Array, *, writable: bool) -> Array:
        lent = array.view()
        if not writable:  # an undeclared write would be a silent race
            lent.flags.writeable = False
        return lent

    def _map(self, function: Callable[..., object], inputs: Sequence[Any], out: Array) -> None:
        if out.size < elementwise.SPLIT_ELEMENTS:
            function(*inputs, out=out)
        else:
            elementwise.map_in_pieces(function, inputs, out)

    def _reduce(self, name: str, x: Array, axes: Shape, out: Array, **options: Any) -> None:
        reductions.reduce_into(name, x, axes, out, options)

    def _matmul(self, left: Array, right: Array, out: Array) -> None:
        matmul.multiply(left, right, out)

    def __reduce__(self) -> str:
        return "CPU"


CPU = Cpu()

hooks.release_memory.append(memory.cache.shrink_to)
hooks.forked.append(blas.forget)
hooks.share_cores = blas.share_cores
