"""The CUDA runtime API, on integer handles and addresses."""

import time
from functools import partial

from .._machine import copies, errors, handles
from .._machine.errors import CUDARuntimeError
from .._machine.machine import driver_call, machine
from .._machine.observations import counts

is_hip = False
streamLegacy, streamPerThread = 1, 2
memcpyHostToHost, memcpyHostToDevice, memcpyDeviceToHost, memcpyDeviceToDevice = range(4)
memcpyDefault = 4
memoryTypeUnregistered, memoryTypeHost, memoryTypeDevice, memoryTypeManaged = range(4)

_VERSION = 12090


class PointerAttributes:
    def __init__(self, device, devicePointer, hostPointer, type=-1):
        self.device = device
        self.devicePointer = devicePointer
        self.hostPointer = hostPointer
        self.type = type


def check_status(status):
    if status:
        raise CUDARuntimeError(status)


def driverGetVersion():
    return _VERSION if machine.has_driver else 0


def runtimeGetVersion():
    return _VERSION


def getDeviceCount():
    machine.initialize()
    return machine.gpus


def getDevice():
    machine.initialize()
    return machine.thread.gpu


def setDevice(device):
    machine.check_ordinal(device)
    machine.thread.gpu = device


def getDeviceProperties(device):
    machine.check_ordinal(device)
    return {
        "name": b"Simulated GPU",
        "totalGlobalMem": machine.capacity[device],
        "major": 8,
        "minor": 0,
        "multiProcessorCount": 108,
        "warpSize": 32,
        "maxThreadsPerBlock": 1024,
        "asyncEngineCount": 2,
        "pciDomainID": 0,
        "pciBusID": device + 1,
        "pciDeviceID": 0,
    }


def deviceGetPCIBusId(device):
    machine.check_ordinal(device)
    return f"0000:{device + 1:02X}:00.0"


def deviceCanAccessPeer(device, peerDevice):
    machine.check_ordinal(device)
    machine.check_ordinal(peerDevice)
    return 0


@driver_call
def memGetInfo():
    gpu = machine.thread.gpu
    machine.check_health(gpu)
    return max(0, machine.capacity[gpu] - machine.space.allocated[gpu]), machine.capacity[gpu]


@driver_call
def pointerGetAttributes(ptr):
    block = machine.space.find(ptr)
    if block is None:
        return PointerAttributes(-2, 0, ptr, memoryTypeUnregistered)
    if block.gpu is None:
        return PointerAttributes(machine.thread.gpu, ptr, ptr, memoryTypeHost)
    return PointerAttributes(block.gpu, ptr, 0, memoryTypeDevice)


def memcpyAsync(dst, src, size, kind, stream):
    copies.copy_async(dst, src, size, kind, stream)


def memcpyPeerAsync(dst, dstDevice, src, srcDevice, size, stream):
    for ptr, device in ((dst, dstDevice), (src, srcDevice)):
        machine.check_ordinal(device)
        if size and pointerGetAttributes(ptr).device != device:
            raise CUDARuntimeError(errors.INVALID_VALUE)
    copies.copy_async(dst, src, size, memcpyDeviceToDevice, stream)


@driver_call
def deviceSynchronize():
    machine.check_health(machine.thread.gpu)
    machine.forbid_capture(*[q for q in machine.streams.values() if q.gpu == machine.thread.gpu])
    counts.device_syncs += 1
    machine.wait(machine.tails_of_gpu(machine.thread.gpu))


@driver_call
def streamSynchronize(stream):
    queue = machine.queue(stream)
    machine.check_health(queue.gpu)
    machine.wait(machine.tail(queue))


@driver_call
def streamWaitEvent(stream, event, flags=0):
    queue, state = machine.queue(stream), handles.find_event(event)
    machine.check_health(queue.gpu)
    machine.check_health(state.gpu)
    counts.event_waits += 1
    machine.enqueue(queue, needs=state.marks)


@driver_call
def eventRecord(event, stream):
    queue, state = machine.queue(stream), handles.find_event(event)
    machine.check_health(queue.gpu)
    if state.gpu != queue.gpu:
        raise CUDARuntimeError(errors.INVALID_HANDLE)
    counts.event_records += 1
    machine.enqueue(queue, partial(_stamp, state) if state.timed else None)
    state.mark = queue.mark()


@driver_call
def eventSynchronize(event):
    state = handles.find_event(event)
    machine.check_health(state.gpu)
    counts.spinning_waits += not state.blocks
    machine.wait(state.marks)


@driver_call
def eventElapsedTime(start, end):
    first, last = handles.find_event(start), handles.find_event(end)
    if first.gpu != last.gpu or not all(state.timed and state.mark for state in (first, last)):
        raise CUDARuntimeError(errors.INVALID_HANDLE)
    machine.check_health(first.gpu)
    if not (first.mark.reached and last.mark.reached):
        raise CUDARuntimeError(errors.NOT_READY)
    return (last.time - first.time) * 1000


def streamQuery(stream):
    return _status_of(_query_stream, stream)


def eventQuery(event):
    return _status_of(_query_event, event)


def _status_of(query, handle):
    """Queries report every failure as a number."""
    try:
        return query(handle)
    except CUDARuntimeError as error:
        return error.status


@driver_call
def _query_stream(stream):
    queue = machine.queue(stream)
    return machine.query(queue.gpu, machine.tail(queue))


@driver_call
def _query_event(event):
    state = handles.find_event(event)
    return machine.query(state.gpu, state.marks)


def _stamp(state):
    state.time = time.perf_counter()


hostAllocPortable = 1
