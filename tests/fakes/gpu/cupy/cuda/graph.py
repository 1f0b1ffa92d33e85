"""Stream capture. A graph repeats its launches on the same addresses, and keeps no array alive."""

from .._machine import errors
from .._machine.guard import guard
from .._machine.machine import driver_call, machine
from .._machine.observations import counts
from .._machine.queues import Capture


class Graph:
    def __init__(self, gpu, launches):
        self._gpu, self._launches = gpu, launches
        self._destruction = (_destroy, gpu, machine.generation)
        counts.graphs_alive += 1

    def __del__(self, postpone=guard.postpone):  # globals may be gone at exit
        postpone(*self._destruction)

    @driver_call
    def launch(self, stream=None):
        queue = machine.queue(machine.current_handle() if stream is None else stream.ptr)
        if queue.gpu != self._gpu:
            raise errors.CUDARuntimeError(errors.INVALID_HANDLE)
        machine.check_health(queue.gpu)
        counts.graph_launches += 1
        for name, run, reads, writes in self._launches:
            machine.enqueue_accesses(name, queue, run, reads, writes)


@driver_call
def _begin_capture(handle):
    queue = machine.queue(handle)
    machine.check_health(queue.gpu)
    if queue.capture is not None:
        raise errors.CUDARuntimeError(errors.ILLEGAL_STATE)
    queue.capture = Capture()


@driver_call
def _end_capture(handle):
    queue = machine.queue(handle)
    capture, queue.capture = queue.capture, None
    machine.check_health(queue.gpu)
    if capture is None or capture.invalidated:
        status = errors.ILLEGAL_STATE if capture is None else errors.CAPTURE_INVALIDATED
        raise errors.CUDARuntimeError(status)
    counts.captures += 1
    return Graph(queue.gpu, capture.launches)


def _destroy(gpu, generation):
    if generation == machine.generation:
        machine.fault_status(gpu)
        counts.graphs_alive -= 1
