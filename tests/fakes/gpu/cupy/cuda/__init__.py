# ruff: noqa: F401

from . import device, driver, graph, memory, nvtx, pinned_memory, runtime, stream
from .device import Device, get_device_id
from .graph import Graph
from .memory import BaseMemory, MemoryPointer, MemoryPool, UnownedMemory, alloc, using_allocator
from .pinned_memory import PinnedMemory, PinnedMemoryPointer, PinnedMemoryPool, alloc_pinned_memory
from .stream import Event, ExternalStream, Stream, get_current_stream, get_elapsed_time


def is_available():
    try:
        return runtime.getDeviceCount() > 0
    except runtime.CUDARuntimeError:
        return False
