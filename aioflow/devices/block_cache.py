"""A cache of host memory blocks, lent out as NumPy arrays.

A block returns to the cache when the last array or view on it is freed. That happens in finalizers,
on any thread and while any lock may be held, so nothing here takes a lock: each step is one atomic
operation on a list, a dict or an integer attribute.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from aioflow.devices.interface import Array, DType, Shape
from aioflow.runtime import state


def block_size(nbytes: int) -> int:
    """`nbytes` rounded up by at most an eighth, so that similar sizes share blocks."""
    step = 1 << max(nbytes.bit_length() - 4, 9)
    return -(-nbytes // step) * step


class BlockCache:
    def __init__(self) -> None:
        self.cached_bytes = 0
        self.leased_bytes = 0
        self._blocks: dict[int, tuple[int, Any]] = {}  # by key, oldest first; popping claims one
        self._keys: dict[int, list[int]] = {}  # by size; may name blocks that were evicted
        self._next_key = itertools.count().__next__
        self._state = state  # module globals may be gone when the last block comes back

    def take(self, size: int) -> Any:
        """The most recently returned block of this size, or None."""
        keys = self._keys.get(size)
        while keys:
            try:
                block = self._blocks.pop(keys.pop())[1]
            except (IndexError, KeyError):
                continue
            self.cached_bytes -= size
            return block
        return None

    def lease(self, block: Any, size: int, address: int, shape: Shape, dtype: DType) -> Array:
        array = np.asarray(_Lease(self, block, size, address, shape, dtype))
        if dtype.kind == "V":  # the array interface has no name for bfloat16
            return array.view(dtype)
        return array

    def owns(self, array: Array) -> bool:
        """Whether `array` lies in one of these blocks."""
        while isinstance(array, np.ndarray):
            array = array.base
        return isinstance(array, _Lease) and array._cache is self

    def release(self, block: Any, size: int) -> None:
        limit = self._state.options.cache_bytes
        if size <= limit and not self._state.closed:
            self.shrink_to(limit - size)
            key = self._next_key()
            self._blocks[key] = size, block
            self.cached_bytes += size
            self._keys.setdefault(size, []).append(key)

    def shrink_to(self, limit: int = 0) -> None:
        for key in list(self._blocks) if self.cached_bytes > limit or not limit else ():
            try:
                size = self._blocks.pop(key)[0]
                self.cached_bytes -= size
                self._keys[size].remove(key)
            except (KeyError, ValueError):
                continue
            if limit and self.cached_bytes <= limit:
                return


class _Lease:
    """The base object of an array on a block. Its finalizer returns the block."""

    __slots__ = ("__array_interface__", "_block", "_cache", "_size")

    def __init__(
        self, cache: BlockCache, block: Any, size: int, address: int, shape: Shape, dtype: DType
    ) -> None:
        self._cache, self._block, self._size = cache, block, size
        cache.leased_bytes += size
        self.__array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": dtype.str,
            "data": (address, False),
        }

    def __del__(self) -> None:
        try:
            self._cache.leased_bytes -= self._size
        except AttributeError:  # __init__ was interrupted
            return
        self._cache.release(self._block, self._size)
