# ruff: noqa: F401

import contextlib as _contextlib

from .._machine.machine import machine as _machine
from . import device, driver, graph, memory, nvtx, pinned_memory, runtime, stream
from .device import Device, get_device_id
from .graph import Graph
from .memory import BaseMemory, MemoryPointer, MemoryPool, UnownedMemory, alloc
from .pinned_memory import PinnedMemory, PinnedMemoryPointer, PinnedMemoryPool, alloc_pinned_memory
from .stream import Event, ExternalStream, Stream, get_current_stream, get_elapsed_time


@_contextlib.contextmanager
def using_allocator(allocator):
    previous, _machine.thread.allocator = _machine.thread.allocator, allocator
    try:
        yield
    finally:
        _machine.thread.allocator = previous


def is_available():
    try:
        return runtime.getDeviceCount() > 0
    except runtime.CUDARuntimeError:
        return False
