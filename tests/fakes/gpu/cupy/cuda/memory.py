"""Device memory: pointers into it, and the pool that it comes from."""

import contextlib
import gc
import operator
from collections import defaultdict

from .._machine.arena import Arena
from .._machine.guard import guard
from .._machine.machine import driver_call, machine
from .._machine.observations import counts
from . import device, runtime

_UNIT = 512


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        self._arguments = (size, total, limit)
        limited = f", limit set to: {limit:,} bytes" if limit else ""
        super().__init__(
            f"Out of memory allocating {size:,} bytes (allocated so far: {total:,} bytes{limited})."
        )

    def __reduce__(self):
        return type(self), self._arguments


class BaseMemory:
    __slots__ = ("device_id", "ptr", "size")  # CuPy's cannot be weakly referenced either

    def __int__(self):
        return self.ptr

    @property
    def device(self):
        return device.Device(self.device_id)


class UnownedMemory(BaseMemory):
    __slots__ = ("_owner",)

    def __init__(self, ptr, size, owner, device_id=-1):
        if device_id < 0:
            if not ptr:
                raise RuntimeError("UnownedMemory requires explicit device ID for a null pointer.")
            device_id = runtime.pointerGetAttributes(ptr).device
        self.ptr, self.size, self.device_id, self._owner = ptr, size, device_id, owner


class PooledMemory(BaseMemory):
    __slots__ = ("_release",)

    def __init__(self, ptr, size, arena, stream):
        self._release = (arena.give_back, ptr, size, stream)
        self.ptr, self.size, self.device_id = ptr, size, machine.thread.gpu

    def __del__(self, postpone=guard.postpone):  # globals may be gone at exit
        postpone(*self._release)


class MemoryPointer:
    __slots__ = ("device_id", "mem", "ptr")

    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + operator.index(offset), mem.device_id

    def __int__(self):
        return self.ptr

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    __radd__ = __add__

    def __sub__(self, offset):
        return self + -offset

    def __iadd__(self, offset):
        self.ptr += offset
        return self

    def __isub__(self, offset):
        return self.__iadd__(-offset)

    @property
    def device(self):
        return device.Device(self.device_id)

    def copy_from_device_async(self, src, size, stream=None):
        if not isinstance(src, MemoryPointer):
            raise TypeError(f"Argument 'src' has incorrect type (got {type(src).__name__})")
        _copy(self.ptr, src.ptr, size, runtime.memcpyDefault, stream)

    def copy_from_host_async(self, mem, size, stream=None):
        _copy(self.ptr, _address(mem), size, runtime.memcpyHostToDevice, stream)

    def copy_to_host_async(self, mem, size, stream=None):
        _copy(_address(mem), self.ptr, size, runtime.memcpyDeviceToHost, stream)


def _address(mem):
    return mem if isinstance(mem, int) else mem.value


def _copy(target, source, size, kind, stream):
    if size > 0:
        handle = machine.current_handle() if stream is None else stream.ptr
        runtime.memcpyAsync(target, source, size, kind, handle)


class MemoryPool:
    """Every method concerns the current device."""

    def __init__(self):
        self._generation = None

    def malloc(self, size):
        if not size:
            return MemoryPointer(UnownedMemory(0, 0, None, runtime.getDevice()), 0)
        size = -(-size // _UNIT) * _UNIT
        memory = self._try_malloc(size)
        if memory is None:
            self.free_all_blocks()
            memory = self._try_malloc(size)
        if memory is None:
            gc.collect()
            self.free_all_blocks()
            memory = self._try_malloc(size)
        if memory is None:
            raise OutOfMemoryError(size, self.total_bytes())
        return MemoryPointer(memory, 0)

    @driver_call
    def free_all_blocks(self, stream=None):
        blocks = self._arena().shed_whole_blocks(None if stream is None else stream.ptr)
        gpu, generation = machine.thread.gpu, machine.generation
        # CuPy calls cudaFree from a destructor, so that no error comes out of it.
        if blocks and not machine.fault_status(gpu):
            counts.device_syncs += 1
            with contextlib.suppress(runtime.CUDARuntimeError):
                machine.wait(machine.tails_of_gpu(gpu))
        if generation == machine.generation:
            for block in blocks:
                machine.space.free(block)

    @driver_call
    def used_bytes(self):
        return self._arena().used

    @driver_call
    def total_bytes(self):
        return self._arena().total

    @driver_call
    def free_bytes(self):
        return self._arena().total - self._arena().used

    @driver_call
    def n_free_blocks(self):
        return self._arena().count_free_chunks()

    @driver_call
    def _try_malloc(self, size):
        arena, gpu, stream = self._arena(), machine.thread.gpu, machine.current_handle()
        ptr = arena.take(size, stream)
        if ptr is None:
            machine.check_health(gpu)
            if machine.space.allocated[gpu] + size > machine.capacity[gpu]:
                return None
            block = machine.space.allocate(size, gpu)
            arena.adopt(block)
            ptr = block.ptr
        return PooledMemory(ptr, size, arena, stream)

    def _arena(self):
        if self._generation != machine.generation:
            self._generation, self._arenas = machine.generation, defaultdict(Arena)
        return self._arenas[machine.thread.gpu]


_default_pool = MemoryPool()


def alloc(size):
    return (machine.thread.allocator or _default_pool.malloc)(size)
