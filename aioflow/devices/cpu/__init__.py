"""The CPU back end: NumPy, with reused buffers and large ops split over the cores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aioflow.devices.cpu import blas, elementwise, matmul, memory, multipass, reductions, scatter
from aioflow.devices.interface import Array, Device, DType, Shape
from aioflow.runtime import cpu_queue, hooks

__all__ = ["CPU"]

_LEAST_SUM, _GREATEST_SUM = 2.0**-20, 2.0**100  # well inside the range of float32


class Cpu(Device):
    name = "cpu"
    _xp = np
    _queue = cpu_queue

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
        if not writable:  # a write that is not in `writes` would race with other readers
            lent.flags.writeable = False
        return lent

    def _map(self, function: Callable[..., object], inputs: Sequence[Any], out: Array) -> None:
        if out.size < elementwise.SPLIT_ELEMENTS:
            function(*inputs, out=out)
        else:
            elementwise.map_in_pieces(function, inputs, out)

    def _map_blocks(
        self, function: Callable[[Array, Array], object], x: Array, out: Array, whole: Shape = ()
    ) -> None:
        multipass.map_blocks(function, x, out, whole)

    def _sum_along(self, x: Array, axes: Shape, *, squares: bool = False) -> Array:
        if multipass.has_short_rows(x, axes):
            return multipass.sum_rows(x, squares=squares)
        return super()._sum_along(x, axes, squares=squares)

    def _exponentials(self, x: Array, axes: Shape, out: Array) -> Array:
        # Subtracting the maximum first costs more than all the rest, so it is done only if the
        # sums show that `exp` overflowed or underflowed.
        sums = self._unshifted_exponentials(x, axes, out)
        if sums.item(sums.argmin()) > _LEAST_SUM and sums.item(sums.argmax()) < _GREATEST_SUM:
            return sums
        with np.errstate(over="ignore", under="ignore"):
            return super()._exponentials(x, axes, out)

    @np.errstate(all="ignore")
    def _unshifted_exponentials(self, x: Array, axes: Shape, out: Array) -> Array:
        return self._sum_along(np.exp(x, out=out), axes)

    def _gather(self, x: Array, key: tuple[Any, ...]) -> Array:
        rows = key[0] if len(key) == 1 and x.ndim and x.size and x.flags.c_contiguous else None
        if type(rows) is np.ndarray and rows.dtype.kind == "i":
            return x.take(rows, 0)  # half the time of indexing
        return super()._gather(x, key)

    def _scatter_add(self, out: Array, key: tuple[Any, ...], value: Array) -> None:
        scatter.add_at(out, key, value)

    def _reduce(self, name: str, x: Array, axes: Shape, out: Array, **options: Any) -> None:
        reductions.reduce_into(name, x, axes, out, options)

    def _matmul(self, left: Array, right: Array, out: Array) -> None:
        matmul.multiply(left, right, out)

    def __reduce__(self) -> str:
        return "CPU"


CPU = Cpu()

hooks.release_memory.append(memory.cache.shrink_to)
hooks.forked.append(blas.reset_after_fork)
hooks.share_cores = blas.share_cores
