"""Sharing GPU arrays with CuPy, torch and other libraries, in order with their streams.

The caller's thread only records events and queues waits on them; it never waits for the device.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import cupy

from aioflow.devices import cuda
from aioflow.devices.cuda.device import Gpu
from aioflow.devices.cuda.discovery import thread_gpu_index
from aioflow.devices.cuda.launcher import running_launcher
from aioflow.devices.interface import Array
from aioflow.runtime import RunQueue, new_queue, type_name

_LEGACY_STREAM = 1
_NO_ORDERING = -1
_MOST_WAITING_QUEUES = 8


def import_dlpack(source: Any, gpu: Gpu) -> tuple[Array, Any]:
    """An array on the memory of `source`, and an event after which it is ready."""
    with gpu._current():
        if gpu._dlpack_stream is None:
            gpu._dlpack_stream = gpu._take_stream()
        stream = gpu._dlpack_stream
        # The stream is passed to the producer and not made current, since a CuPy producer makes
        # it wait for whatever stream is current.
        redirected = SimpleNamespace(
            __dlpack_device__=source.__dlpack_device__,
            __dlpack__=lambda **options: source.__dlpack__(**options | {"stream": stream.ptr}),
        )
        return cupy.from_dlpack(redirected), _record_event(stream.ptr)


def import_array_interface(source: Any) -> tuple[Gpu, Array, Any]:
    interface = dict(source.__cuda_array_interface__)
    address = interface["data"][0]
    gpu = _gpu_of_this_thread()
    if address:
        with gpu._current():  # asking needs a context
            gpu = cuda.find(cupy.cuda.runtime.pointerGetAttributes(address).device)
    # Given the stream, CuPy would block until it is idle. Version 2 names none, and means legacy.
    producer = interface.get("stream", _LEGACY_STREAM)
    holder = SimpleNamespace(__cuda_array_interface__=interface | {"stream": None}, owner=source)
    with gpu._current():
        return gpu, cupy.asarray(holder), None if producer is None else _record_event(producer)


def export_dlpack(gpu: Gpu, array: Array, ready: Any, stream: int | None, **options: Any) -> Any:
    with gpu._current():
        if stream != _NO_ORDERING:
            cupy.cuda.runtime.streamWaitEvent(stream or _LEGACY_STREAM, ready.ptr)
        return array.__dlpack__(stream=_NO_ORDERING, **options)


def export_array_interface(gpu: Gpu, array: Array, ready: Any) -> dict[str, Any]:
    """The consumer waits for the stream that is named, so it must be one that always exists."""
    with gpu._current():
        cupy.cuda.runtime.streamWaitEvent(_LEGACY_STREAM, ready.ptr)
        return dict(array.__cuda_array_interface__) | {"stream": _LEGACY_STREAM}


def record_on_running_stream() -> Any:
    """From an instruction: an event after all that its stream has been given."""
    return _record_event(running_launcher().stream.ptr)


def wait_on_running_stream(marker: Any) -> None:
    """From an instruction: have its stream wait for an event of ours, CuPy's or torch's."""
    if marker is None:
        return
    handle = marker.ptr if isinstance(marker, cupy.cuda.Event) else marker.cuda_event
    if handle:  # torch makes an event only when it is first recorded
        launcher = running_launcher()
        launcher.keep(marker)
        cupy.cuda.runtime.streamWaitEvent(launcher.stream.ptr, handle)


def as_event(thing: Any) -> tuple[Gpu, Any]:
    """A foreign event as it is, or a new one at the present end of a foreign stream."""
    if isinstance(thing, cupy.cuda.Event) or hasattr(thing, "cuda_event"):
        index = getattr(getattr(thing, "device", None), "index", None)
        return _gpu_of_this_thread() if index is None else cuda.find(index), thing
    if hasattr(thing, "cuda_stream"):
        handle, index = thing.cuda_stream, thing.device.index
    elif hasattr(thing, "ptr") and hasattr(thing, "wait_event"):
        handle, index = thing.ptr, thing.device_id
    else:
        raise TypeError(
            f"cuda.wait: expected a CuPy or torch stream or event, not {type_name(thing)}"
        )
    gpu = _gpu_of_this_thread() if index < 0 else cuda.find(index)
    with gpu._current():
        return gpu, _record_event(handle)


def idle_queue(gpu: Gpu) -> RunQueue:
    """An idle queue for a wait, since a CUDA stream that waits holds up everything behind it."""
    for queue in gpu._waiting_queues:
        if not queue.pending:
            return queue
    if len(gpu._waiting_queues) >= _MOST_WAITING_QUEUES:
        return min(gpu._waiting_queues, key=lambda each: each.pending)
    queue = new_queue(f"{gpu}-wait", None, new_launcher=gpu._new_launcher)
    gpu._waiting_queues.append(queue)
    return queue


def _gpu_of_this_thread() -> Gpu:
    return cuda.find(thread_gpu_index(cupy.cuda.runtime.getDevice()))


def _record_event(stream_handle: int) -> Any:
    event = cupy.cuda.Event(disable_timing=True)
    cupy.cuda.runtime.eventRecord(event.ptr, stream_handle)
    return event
