"""Allocations and their addresses. Pinned ones are real; a device address points at nothing."""

import bisect
import weakref
from collections import Counter
from typing import NamedTuple

import numpy as np

FIRST_DEVICE_ADDRESS = 1 << 56  # above every host address
_ALIGNMENT = 512
_POISON = 0xFF  # NaN as a float, so that a read of unwritten memory shows
_MOST_POISONED = 1 << 24  # beyond this, untouched pages stay free of charge


class Block:
    """One cudaMalloc, or with `gpu` None one cudaHostAlloc."""

    def __init__(self, size, gpu):
        padded = np.empty(size + _ALIGNMENT, np.uint8)
        self.bytes = padded[-padded.ctypes.data % _ALIGNMENT :][:size]
        self.bytes[:_MOST_POISONED] = _POISON
        self.ptr = self.bytes.ctypes.data
        self.size = size
        self.gpu = gpu
        self.freed = False
        self.history = {}  # kept by `races`, like the watches
        self.watches = []

    def region(self, ptr, size):
        offset = ptr - self.ptr
        return Region(self, self.bytes[offset : offset + size], ptr)


class Region(NamedTuple):
    """The bytes of `block` that `view` covers. Holding one keeps no pool memory in use."""

    block: Block
    view: np.ndarray
    ptr: int


class AddressSpace:
    def __init__(self):
        self.allocated = Counter()  # bytes, by GPU
        self._blocks = weakref.WeakValueDictionary()  # a reset leaves blocks to their last users
        self._starts = []
        self._next = FIRST_DEVICE_ADDRESS

    def allocate(self, size, gpu):
        block = Block(size, gpu)
        if gpu is not None:
            block.ptr = self._next
            self._next += (size // _ALIGNMENT + 2) * _ALIGNMENT  # a gap: no two blocks touch
            self.allocated[gpu] += size
        self._blocks[block.ptr] = block
        bisect.insort(self._starts, block.ptr)
        return block

    def free(self, block):
        block.freed = True
        del self._blocks[block.ptr]
        del self._starts[bisect.bisect_left(self._starts, block.ptr)]
        if block.gpu is not None:
            self.allocated[block.gpu] -= block.size

    def find(self, ptr):
        while place := bisect.bisect_right(self._starts, ptr):
            block = self._blocks.get(self._starts[place - 1])
            if block is not None:
                return block if ptr < block.ptr + block.size else None
            del self._starts[place - 1]
        return None
