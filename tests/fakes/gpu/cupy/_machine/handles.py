"""The making and destroying of streams and events."""

from dataclasses import dataclass

from . import errors
from .errors import CUDARuntimeError
from .machine import driver_call, machine
from .observations import counts
from .queues import Mark, Queue


@dataclass
class EventState:
    gpu: int
    blocks: bool
    timed: bool
    mark: Mark | None = None
    time: float = 0.0

    @property
    def marks(self):
        return [self.mark] if self.mark else []


@driver_call
def create_stream(blocking):
    machine.check_health(machine.thread.gpu)
    handle = next(machine.handles)
    machine.streams[handle] = Queue(f"stream {handle:#x}", machine.thread.gpu, blocking)
    counts.streams_alive += 1
    return handle


def destroy_stream(handle, generation):
    queue = machine.streams.pop(handle)  # its pending work still runs
    if generation == machine.generation:
        machine.fault_status(queue.gpu)
        counts.streams_alive -= 1


@driver_call
def create_event(blocks, timed):
    machine.check_health(machine.thread.gpu)
    handle = next(machine.handles)
    machine.events[handle] = EventState(machine.thread.gpu, blocks, timed)
    counts.events_created += 1
    return handle


def destroy_event(handle, generation):
    event = machine.events.pop(handle)
    if generation == machine.generation:
        machine.fault_status(event.gpu)


def find_event(handle):
    if handle not in machine.events:
        raise CUDARuntimeError(errors.INVALID_HANDLE)
    return machine.events[handle]
