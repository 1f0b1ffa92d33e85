"""The driver's state, and the three things done to it: launch, wait and query.

Everything here is guarded by `guard`, apart from `thread`, which each thread has to itself.
"""

import functools
import itertools
import os
import threading

from . import errors, races
from .blocks import AddressSpace
from .engine import Engine
from .errors import CUDADriverError, CUDARuntimeError
from .guard import guard
from .observations import counts
from .queues import Queue, Work, tell_host

LEGACY = 1
PER_THREAD = 2
DEFAULT_MEMORY = 4 << 30


class _ThreadState(threading.local):
    def __init__(self):
        self.gpu = 0
        self.streams = {}  # the current one, by GPU
        self.entered = []  # (GPU, stream) for each open `with stream:`
        self.own_queues = {}  # the per-thread default stream, by GPU
        self.ranges = []
        self.allocator = None


class Machine:
    def __init__(self):
        self.gpus = int(os.environ.get("SIMULATED_GPUS", "2"))
        self.has_driver = os.environ.get("SIMULATED_DRIVER") != "missing"
        self.capacity = dict.fromkeys(range(self.gpus), DEFAULT_MEMORY)
        self.generation = 0  # how many resets there have been
        self.thread = _ThreadState()
        self.engine = Engine()
        self.engine.reseed(int(os.environ.get("SIMULATED_GPU_SEED", "0")))
        self.space = AddressSpace()
        self.streams = {}  # by handle, like the events
        self.events = {}
        self.handles = itertools.count(0x1000, 0x10)
        self._legacy = {}
        self._unconfirmed = {}  # queues that may have work later than `known`, as an ordered set
        self._initialized = False
        self._forked = False

    def reset(self, seed, gpus, memory):
        self.engine.finish_everything()
        for queue in self._unconfirmed:
            queue.finished = queue.launched  # a fault leaves it behind
            tell_host(queue.mark())
        self._unconfirmed.clear()
        self.engine.faults.clear()
        self.engine.reseed(seed)
        self.space.allocated.clear()
        self.gpus, self.has_driver = gpus, True
        self.capacity = dict.fromkeys(range(gpus), memory)
        self.generation += 1
        self.thread.gpu, self.thread.streams = 0, {}
        guard.wake_all()

    def after_fork(self):
        guard.start_afresh_after_fork()
        self._forked = self._initialized

    def initialize(self):
        if self._forked:
            raise CUDARuntimeError(errors.NOT_INITIALIZED)
        if not self.has_driver:
            raise CUDARuntimeError(errors.NO_DRIVER)
        if not self.gpus:
            raise CUDARuntimeError(errors.NO_DEVICE)
        self._initialized = True

    def check_ordinal(self, gpu):
        self.initialize()
        if not 0 <= gpu < self.gpus:
            raise CUDARuntimeError(errors.INVALID_DEVICE)

    def fault_status(self, gpu):
        """0 for a healthy GPU. Asking stands for a call into its context."""
        if gpu not in self.engine.faults:
            return 0
        counts.calls_after_fault += 1
        return self.engine.faults[gpu][0]

    def check_health(self, gpu, error=CUDARuntimeError):
        if status := self.fault_status(gpu):
            raise error(status) from self.engine.faults[gpu][1]

    def queue(self, handle):
        gpu = self.thread.gpu
        if handle in (0, LEGACY):
            if gpu not in self._legacy:
                self._legacy[gpu] = Queue("the legacy stream", gpu, blocking=False)
            return self._legacy[gpu]
        if handle == PER_THREAD:
            if gpu not in self.thread.own_queues:
                self.thread.own_queues[gpu] = Queue("a per-thread stream", gpu, blocking=True)
            return self.thread.own_queues[gpu]
        if handle not in self.streams:
            raise CUDARuntimeError(errors.INVALID_HANDLE)
        return self.streams[handle]

    def current_handle(self):
        stream = self.thread.streams.get(self.thread.gpu)
        return 0 if stream is None else stream.ptr

    def tail(self, queue):
        """What must finish before `queue` counts as idle."""
        self.forbid_capture(queue)
        return [queue.mark(), *self._implicit_needs(queue)]

    def tails_of_gpu(self, gpu):
        return [queue.mark() for queue in self._unconfirmed_queues() if queue.gpu == gpu]

    def forbid_capture(self, *queues):
        """The call fails, and so will the captures."""
        captures = [queue.capture for queue in queues if queue.capture is not None]
        for capture in captures:
            capture.invalidated = True
        if captures:
            raise CUDARuntimeError(errors.CAPTURE_UNSUPPORTED)

    def enqueue(self, queue, run=None, needs=()):
        self.forbid_capture(queue)
        work = self.engine.submit(queue, run, (*needs, *self._implicit_needs(queue)))
        self._unconfirmed[queue] = None
        return work

    def enqueue_accesses(self, name, queue, run, reads, writes):
        if queue.capture is not None:
            if queue.capture.invalidated:
                raise CUDADriverError(errors.CAPTURE_INVALIDATED)
            queue.capture.launches.append((name, run, tuple(reads), tuple(writes)))
            return races.Launch(name, queue), Work(run, ())
        work = self.enqueue(queue, run)
        launch = races.Launch(name, queue)
        for regions, is_write in ((reads, False), (writes, True)):
            for region in regions:
                races.note_access(launch, region, is_write)
                if region.block.freed:
                    work.run = _touch_freed_memory
        return launch, work

    def wait(self, marks, *, tell=True):
        """Block the host. The caller has checked that the marks' GPU was healthy."""
        counts.host_waits[threading.current_thread().name] += 1
        for mark in marks:
            while not self.engine.run_up_to(mark):
                self.engine.run_all()  # the GPU would go on meanwhile, perhaps into a fault
                if fault := self.engine.faults.get(mark.queue.gpu):
                    raise CUDARuntimeError(fault[0]) from fault[1]
                if not mark.reached:
                    guard.wait()
        if tell:
            for mark in marks:
                tell_host(mark)

    def query(self, gpu, marks):
        if status := self.fault_status(gpu):
            return status
        for mark in marks:
            hurry = not mark.reached and self.engine.random.random() < 0.4
            if hurry and not self.engine.run_up_to(mark):
                self.engine.run_all()
        if gpu in self.engine.faults:
            return self.engine.faults[gpu][0]
        if not all(mark.reached for mark in marks):
            return errors.NOT_READY
        for mark in marks:
            tell_host(mark)
        return 0

    def _unconfirmed_queues(self):
        self._unconfirmed = {q: None for q in self._unconfirmed if q.known < q.launched}
        return self._unconfirmed

    def _implicit_needs(self, queue):
        legacy = self._legacy.get(queue.gpu)
        if queue is legacy:
            others = [q for q in self._unconfirmed_queues() if q.blocking and q.gpu == queue.gpu]
        else:
            others = [legacy] if queue.blocking and legacy else []
        return [other.mark() for other in others if other.known < other.launched]


def _touch_freed_memory():
    raise errors.Trap(errors.ILLEGAL_ADDRESS)


machine = Machine()
os.register_at_fork(after_in_child=machine.after_fork)


def driver_call(function):
    """Run `function` under the lock, after the GPUs have had a chance to get on."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        with guard:
            machine.initialize()
            machine.engine.maybe_step()
            return function(*args, **kwargs)

    return call


@driver_call
def launch_kernel(name, run, reads=(), writes=(), *, held=False, in_any_order=False):
    """Queue `run` on the current stream. It may hold regions, but nothing of the caller's."""
    queue = machine.queue(machine.current_handle())
    if queue.gpu != machine.thread.gpu:
        raise CUDADriverError(errors.INVALID_HANDLE)
    machine.check_health(queue.gpu, CUDADriverError)
    counts.launches += queue.capture is None
    launch, work = machine.enqueue_accesses(name, queue, run, reads, writes)
    work.held = held
    if in_any_order:
        for source, target in itertools.product(reads, writes):
            races.note_self_overlap(launch, source, target)
    return work
