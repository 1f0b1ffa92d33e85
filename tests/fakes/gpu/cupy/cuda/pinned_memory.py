"""Page-locked host memory, at real addresses."""

import ctypes
import functools
from collections import defaultdict

from .._machine import races
from .._machine.guard import guard
from .._machine.machine import driver_call, machine
from .._machine.observations import counts
from . import runtime

_UNIT = 512
_sizes = {}  # as asked for, by address


@driver_call
def _host_alloc(size):
    machine.check_health(machine.thread.gpu)
    counts.pinned_allocations += 1
    counts.pinned_bytes += size
    _sizes[(block := machine.space.allocate(size, None)).ptr] = size
    return block


def _free_host(block, gpu, generation):
    size = _sizes.pop(block.ptr)
    # cudaFreeHost stalls the device, but does not promise to let a copy finish.
    if generation == machine.generation and not machine.fault_status(gpu):
        counts.pinned_bytes -= size
        counts.device_syncs += 1
        races.note_free(block)
    machine.space.free(block)


class PinnedMemory:
    _release = None

    def __init__(self, size, flags=0):
        self.size, self.ptr = size, 0
        if size > 0:
            block = _host_alloc(size)
            self.ptr = block.ptr
            self._release = (_free_host, block, machine.thread.gpu, machine.generation)

    def __del__(self, postpone=guard.postpone):  # globals may be gone at exit
        if self._release:
            postpone(*self._release)

    def __int__(self):
        return self.ptr


class PooledPinnedMemory(PinnedMemory):
    def __init__(self, block, free_list):
        self.size, self.ptr = block.size, block.ptr
        self._release = (free_list.append, block)


class PinnedMemoryPointer:
    def __new__(cls, mem, offset):
        return _buffer_type(mem.size - offset).from_address(mem.ptr + offset)

    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset

    def __int__(self):
        return self.ptr

    def __add__(self, offset):
        return PinnedMemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    def __sub__(self, offset):
        return self + -offset

    def __bool__(self):
        return True

    def size(self):
        return self.mem.size - (self.ptr - self.mem.ptr)


@functools.cache
def _buffer_type(size):
    """Before Python 3.12 a class can offer the buffer protocol only by inheriting it."""

    class Buffer(PinnedMemoryPointer, ctypes.c_byte * size):
        __hash__ = object.__hash__

    return Buffer


class PinnedMemoryPool:
    def __init__(self):
        self._generation = None

    @driver_call
    def malloc(self, size):
        if not size:
            return PinnedMemoryPointer(PinnedMemory(0), 0)
        size = max(_UNIT, 1 << (size - 1).bit_length())
        free = self._free_lists()[size]
        return PinnedMemoryPointer(
            PooledPinnedMemory(free.pop() if free else _host_alloc(size), free), 0
        )

    def free_all_blocks(self):
        _release_finished()
        with guard:
            for free in self._free_lists().values():
                while free:
                    _free_host(free.pop(), machine.thread.gpu, machine.generation)

    def n_free_blocks(self):
        with guard:
            return sum(map(len, self._free_lists().values()))

    def _free_lists(self):
        if self._generation != machine.generation:
            self._generation, self._free = machine.generation, defaultdict(list)
        return self._free


_default_pool = PinnedMemoryPool()
_retained = {}  # by event, the sources of `asarray` that are read in place


def alloc_pinned_memory(size):
    _release_finished()
    return _default_pool.malloc(size)


def is_memory_pinned(data):
    return runtime.pointerGetAttributes(data).type == runtime.memoryTypeHost


def _retain_until(event, source):
    _release_finished()
    _retained[event] = source


def _release_finished():
    for event in list(_retained):
        if event.done:
            _retained.pop(event, None)
