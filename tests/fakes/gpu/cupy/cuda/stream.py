"""Streams and events as objects that own their handles."""

import warnings

from .._machine import handles
from .._machine.guard import guard
from .._machine.machine import machine
from . import graph, runtime


def get_current_stream(device_id=-1):
    current = runtime.getDevice()
    return machine.thread.streams.get(current if device_id == -1 else device_id, Stream.null)


def get_elapsed_time(start_event, end_event):
    return runtime.eventElapsedTime(start_event.ptr, end_event.ptr)


class _HandleOwner:
    _destruction = None

    def __del__(self, postpone=guard.postpone):  # globals may be gone at exit
        if self._destruction:
            postpone(*self._destruction)


class Event(_HandleOwner):
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        if interprocess and not disable_timing:
            raise ValueError("Timing must be disabled for interprocess events")
        self.ptr = handles.create_event(block, not disable_timing)
        self._destruction = (handles.destroy_event, self.ptr, machine.generation)

    @property
    def done(self):
        return runtime.eventQuery(self.ptr) == 0

    def record(self, stream=None):
        runtime.eventRecord(self.ptr, (stream or get_current_stream()).ptr)

    def synchronize(self):
        runtime.eventSynchronize(self.ptr)


class _BaseStream(_HandleOwner):
    def __init__(self, ptr, device_id):
        self.ptr = ptr
        self.device_id = device_id

    def __eq__(self, other):
        return isinstance(other, _BaseStream) and self.ptr == other.ptr

    def __hash__(self):
        return self.ptr

    def __repr__(self):
        return f"<{type(self).__name__} {self.ptr} (device {self.device_id})>"

    def __cuda_stream__(self):
        return (0, self.ptr)

    def __enter__(self):
        self.use()
        machine.thread.entered.append((machine.thread.gpu, self))
        return self

    def __exit__(self, *exception):
        # Back to the enclosing `with`, or else to the null stream: CuPy forgets an earlier `use()`.
        entered = machine.thread.entered
        gpu, _ = entered.pop()
        enclosing = (stream for its_gpu, stream in reversed(entered) if its_gpu == gpu)
        machine.thread.streams[gpu] = next(enclosing, Stream.null)

    def use(self):
        current = runtime.getDevice()
        if self.device_id not in (-1, current):
            raise RuntimeError(
                f"This stream belongs to device {self.device_id}, "
                f"which does not match with the current device ({current})"
            )
        machine.thread.streams[current] = self
        return self

    @property
    def done(self):
        return runtime.streamQuery(self.ptr) == 0

    @property
    def is_non_blocking(self):
        with guard:
            return self.ptr > runtime.streamPerThread and not machine.queue(self.ptr).blocking

    def synchronize(self):
        runtime.streamSynchronize(self.ptr)

    def record(self, event=None):
        event = event or Event()
        runtime.eventRecord(event.ptr, self.ptr)
        return event

    def wait_event(self, event):
        runtime.streamWaitEvent(self.ptr, event.ptr)

    def begin_capture(self, mode=None):
        if self.ptr in (0, runtime.streamLegacy):
            raise RuntimeError("cannot capture on the default (legacy) stream")
        graph._begin_capture(self.ptr)

    def end_capture(self):
        return graph._end_capture(self.ptr)

    def is_capturing(self):
        with guard:
            return machine.queue(self.ptr).capture is not None


class Stream(_BaseStream):
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        if null or ptds:
            super().__init__(0 if null else runtime.streamPerThread, -1)
        else:
            super().__init__(handles.create_stream(not non_blocking), runtime.getDevice())
            self._destruction = (handles.destroy_stream, self.ptr, machine.generation)

    @classmethod
    def from_external(cls, obj):
        version, ptr = obj.__cuda_stream__()
        if version != 0:
            raise ValueError(f"__cuda_stream__() returned unsupported version {version}")
        stream = cls.__new__(cls)
        _BaseStream.__init__(stream, ptr, runtime.getDevice())
        stream._owner = obj
        return stream


class ExternalStream(_BaseStream):
    def __init__(self, ptr, device_id=-1):
        message = "ExternalStream is deprecated. Use Stream.from_external() instead"
        warnings.warn(message, DeprecationWarning, stacklevel=2)
        super().__init__(ptr, device_id)


Stream.null = Stream(null=True)
Stream.ptds = Stream(ptds=True)
