"""Reuses large buffers: a fresh one costs a page fault for every page, often more than the op."""

from __future__ import annotations

import contextlib
import math
import mmap
from typing import Any

import numpy as np

from aioflow._platform import usable_memory
from aioflow.devices.block_cache import BlockCache, block_size
from aioflow.devices.interface import Array, DType, Shape
from aioflow.runtime import OutOfMemoryError, retry_allocation

POOLED_BYTES = 128 << 10  # below this, malloc reuses memory well enough
_CHECKED_BYTES = 256 << 20
_HUGE_PAGE_BYTES = 2 << 20

cache = BlockCache()


def empty(shape: Shape, dtype: DType) -> Array:
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < POOLED_BYTES:
        return np.empty(shape, dtype)
    # The kernel would grant this and kill the process when it is filled.
    if nbytes > _CHECKED_BYTES and nbytes > usable_memory():
        raise OutOfMemoryError(_shortage(nbytes))
    size = block_size(nbytes)
    block = cache.take(size)
    if block is None:
        try:
            block = _allocate(size)
        except MemoryError:
            block = retry_allocation(lambda: _allocate(size), lambda: _shortage(nbytes))
    return cache.lease(block, size, block[1], shape, dtype)


def unpooled(nbytes: int) -> Array:
    """Bytes that go back to the system when they are dropped."""
    return np.frombuffer(_allocate(nbytes)[0], np.uint8)


def _allocate(size: int) -> tuple[Any, int]:
    """With mmap, since malloc would keep freed blocks in each thread's arena."""
    try:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as refusal:
        raise MemoryError from refusal
    if size >= _HUGE_PAGE_BYTES:
        with contextlib.suppress(AttributeError, OSError):  # not every system has them
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping, np.frombuffer(mapping, np.uint8).__array_interface__["data"][0]


def usage() -> str:
    return (
        f"large tensors are using {cache.leased_bytes:,} bytes of the {usable_memory():,} "
        "that this process may have"
    )


def _shortage(nbytes: int) -> str:
    return f"out of memory on cpu: could not allocate {nbytes:,} bytes; {usage()}"
