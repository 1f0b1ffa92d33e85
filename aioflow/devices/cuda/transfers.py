"""Asynchronous copies on the running instruction's stream, through pooled pinned buffers."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

import cupy
import numpy as np

from aioflow._platform import never_free
from aioflow.devices.block_cache import BlockCache, block_size
from aioflow.devices.cuda.launcher import running_launcher
from aioflow.devices.interface import Array, DType, Shape
from aioflow.runtime import HEAVY_BYTES, retry_allocation

_MEMORY_ALLOCATION = 2

staging = BlockCache()
# Unpinning waits for the device, so it is left to a stream's thread. Any thread may append.
evicted: deque[Any] = deque()
never_free(evicted)  # what is left at exit may belong to a context that has faulted


class _PinnedBlock:
    """Not from CuPy's pinned pool, which rounds up to a power of two and keeps what we evict."""

    _memory: Any = None

    def __init__(self, size: int) -> None:
        self._memory = cupy.cuda.PinnedMemory(size, cupy.cuda.runtime.hostAllocPortable)
        self.ptr: int = self._memory.ptr

    def __del__(self, evicted: deque[Any] = evicted) -> None:  # globals may be gone at exit
        evicted.append(self._memory)


def upload(host: Array, out: Array) -> Array:
    """A host array that is pinned already is read in place: the instruction keeps it unchanged."""
    if host.size:
        if not (staging.owns(host) and host.flags.c_contiguous):
            pageable, host = host, _pinned(host.shape, host.dtype)
            host[...] = pageable
            launcher = running_launcher()
            launcher.keep(host)
            if host.nbytes >= HEAVY_BYTES:
                launcher.hurry()  # so that earlier uploads' buffers come back for the next
        out.data.copy_from_host_async(_address(host), host.nbytes)
    return out


def download(array: Array) -> Array:
    """A pinned array that holds the value once the running instruction is complete."""
    host = _pinned(array.shape, array.dtype)
    if host.size:
        packed = array if array.flags.c_contiguous else array.copy()
        packed.data.copy_to_host_async(_address(host), host.nbytes)
    return host


def copy_between_gpus(contiguous: Array, out: Array) -> Array:
    if out.size:
        out.data.copy_from_device_async(contiguous.data, out.nbytes)
    return out


def cached_staging(shape: Shape, dtype: DType) -> Array:
    """A pinned array if the cache has one, else None: pinning memory is too slow for a caller."""
    size = block_size(math.prod(shape) * dtype.itemsize)
    block = staging.take(size)
    return None if block is None else staging.lease(block, size, block.ptr, shape, dtype)


def release_staging() -> None:
    staging.shrink_to()
    evicted.clear()
    cupy.get_default_pinned_memory_pool().free_all_blocks()  # `cupy.asarray` uses it


def _pinned(shape: Shape, dtype: DType) -> Array:
    evicted.clear()
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return np.empty(shape, dtype)
    if (cached := cached_staging(shape, dtype)) is not None:
        return cached
    size = block_size(nbytes)
    try:
        block = _pin(size)
    except MemoryError:
        block = retry_allocation(
            lambda: _pin(size),
            lambda: (
                f"out of memory on cpu: could not pin {nbytes:,} bytes for a copy; "
                f"{staging.leased_bytes:,} are pinned for others"
            ),
        )
    return staging.lease(block, size, block.ptr, shape, dtype)


def _pin(size: int) -> Array:
    evicted.clear()  # a retry follows an eviction
    try:
        return _PinnedBlock(size)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status == _MEMORY_ALLOCATION:
            raise MemoryError from error
        raise


def _address(host: Array) -> int:
    address: int = host.__array_interface__["data"][0]
    return address
