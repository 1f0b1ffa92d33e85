"""One GPU's share of the memory pool: best fit, splitting and merging, a free list a stream."""

import bisect
from collections import defaultdict


class _FreeList:
    def __init__(self):
        self.chunks = []  # (size, address), sorted
        self._size_at = {}
        self._start_of_end = {}

    def take(self, size):
        place = bisect.bisect_left(self.chunks, (size, 0))
        if place == len(self.chunks):
            return None
        found, ptr = self.chunks[place]
        self.remove(ptr)
        if found > size:
            self.add(ptr + size, found - size)
        return ptr

    def add(self, ptr, size):
        if ptr + size in self._size_at:
            size += self.remove(ptr + size)
        if ptr in self._start_of_end:
            ptr = self._start_of_end[ptr]
            size += self.remove(ptr)
        bisect.insort(self.chunks, (size, ptr))
        self._size_at[ptr] = size
        self._start_of_end[ptr + size] = ptr

    def remove(self, ptr):
        size = self._size_at.pop(ptr)
        del self._start_of_end[ptr + size]
        del self.chunks[bisect.bisect_left(self.chunks, (size, ptr))]
        return size


class Arena:
    def __init__(self):
        self.used = 0
        self.total = 0
        self._blocks = {}  # by address
        self._free = defaultdict(_FreeList)  # by stream handle

    def take(self, size, stream):
        ptr = self._free[stream].take(size)
        if ptr is not None:
            self.used += size
        return ptr

    def adopt(self, block):
        self._blocks[block.ptr] = block
        self.total += block.size
        self.used += block.size

    def give_back(self, ptr, size, stream):
        self.used -= size
        self._free[stream].add(ptr, size)

    def count_free_chunks(self):
        return sum(len(free.chunks) for free in self._free.values())

    def shed_whole_blocks(self, stream=None):
        """Remove and return the blocks of which no part is in use."""
        shed = []
        for free in self._free.values() if stream is None else [self._free[stream]]:
            for size, ptr in list(free.chunks):
                if ptr in self._blocks and self._blocks[ptr].size == size:
                    self.total -= free.remove(ptr)
                    shed.append(self._blocks.pop(ptr))
        return shed
