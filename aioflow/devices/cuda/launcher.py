"""A GPU stream: its thread launches kernels, and a watcher thread waits for them to complete."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from functools import partial
from types import CoroutineType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import cupy
from cupy.cuda import nvtx

from aioflow._platform import name_this_thread, never_free, start_daemon
from aioflow.devices.cuda import faults
from aioflow.devices.cuda.fences import Fences
from aioflow.devices.cuda.timing import LaunchTimer
from aioflow.runtime import (
    USER,
    DeviceUnavailable,
    Failure,
    ForkError,
    Latch,
    Launcher,
    Node,
    Record,
    after_unlock,
    call,
    change,
    complete_launches,
    current_worker,
    hooks,
    locked,
)

if TYPE_CHECKING:
    from aioflow.devices.cuda.device import Gpu

_FENCE_PERIOD = 128  # launches; completion is noticed at least this often
_IDLE_TIMEOUT = 0.05  # seconds without a launch after which the last few are awaited, to free them


class CudaLauncher(Launcher):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.gpu = gpu
        self.stream: Any = None
        self._fences: Fences
        self._awaited = 0  # the latest launch that someone awaits; any thread raises it
        self._depended_on = 0  # the latest launch that work on another stream follows
        self._complete_through = 0  # written under the session's lock
        self._next_check = _FENCE_PERIOD
        self._waited_for: WeakKeyDictionary[Launcher, int] = WeakKeyDictionary()
        self._kept: dict[Node, list[object]] = {}
        self._current: Node | None = None
        self._timer: LaunchTimer | None = None  # made by the first launch that is traced
        self._closing = False
        self._watched = False
        self._watcher: threading.Thread | None = None
        self._watcher_ended = Latch()
        self._wakeup = threading.Lock()
        self._wakeup.acquire()

    def open(self) -> None:
        if self.gpu._forked:
            raise ForkError(f"{self.gpu} stayed with the parent; start children with 'spawn'")
        if self.gpu._failure is not None:
            return  # every instruction gets that failure, and makes no CUDA call
        # CuPy's current stream is per thread. It is set for the thread's life, so that it also
        # holds across a coroutine's awaits.
        try:
            cupy.cuda.Device(self.gpu.index).use()
            self.stream = self.gpu._take_stream()
        except faults.CUDA_ERRORS as error:
            if faults.is_sticky(error):  # another stream's work has faulted, unnoticed so far
                faults.mark_lost(self.gpu, error)
                return
            raise DeviceUnavailable(
                f"cannot use {self.gpu}: {error}; see in `nvidia-smi` whether it is full or taken"
            ) from error
        self.stream.__enter__()  # any `with stream:` in users' code would undo a mere `use()`
        self._fences = Fences(self.gpu, self.stream)
        self._watched = True
        name = f"aioflow-{self.gpu}-watcher"
        start_daemon(self._watch, name, refused=self._run_without_watcher)

    def close(self) -> None:
        self._closing = True
        self._wake_watcher()
        if self.gpu._failure is not None:
            never_free(self)
        elif self.stream is not None:
            self._watcher_ended.wait(math.inf)
            if self._watcher is not None:
                self._watcher.join()
            self.gpu._spare_streams.append(self.stream)
            self._fences.close()
            self.stream.__exit__(None, None, None)
            self.stream = self._timer = None

    def call(self, instruction: Node) -> Any:
        if self.gpu._failure is None:
            try:
                self._prepare(instruction)
            except faults.CUDA_ERRORS as error:
                faults.mark_lost(self.gpu, error)
        if self.gpu._failure is not None:
            instruction.drop_call()
            return self.gpu._failure
        self._current = instruction
        if instruction.kind == USER:  # kernels may be using arrays that only these refer to
            self.keep(instruction.function, instruction.args)
        for record in instruction.writes:
            if record.weight is not None and not record.weight.nbytes:
                record.weight.home = self
        if nvtx.available:
            name = instruction.name
            nvtx.RangePush(name if name.isascii() else name.encode("ascii", "replace").decode())
        try:
            if hooks.device_tracer is not None:
                return self._call_timed(instruction)
            return call(instruction)
        finally:
            self._current = None
            if nvtx.available:
                nvtx.RangePop()

    def _call_timed(self, instruction: Node) -> Any:
        try:
            timer = self._timer = self._timer or LaunchTimer(self.stream)
            start = timer.start()
        except faults.CUDA_ERRORS as error:
            instruction.drop_call()
            return faults.mark_lost(self.gpu, error)
        outcome = call(instruction)
        if not isinstance(outcome, (Failure, CoroutineType)) and self.gpu._failure is None:
            try:
                timer.stop(start, instruction, self.launches + 1)
            except faults.CUDA_ERRORS as error:
                faults.mark_lost(self.gpu, error)
        return outcome

    def keep(self, *objects: object) -> None:
        """Keep these alive until the running instruction is complete."""
        assert self._current is not None
        self._kept.setdefault(self._current, []).extend(objects)

    def lend_stream(self) -> int:
        """The CUDA stream's handle, for a library that may hold it for the life of the process."""
        handle: int = self.stream.ptr
        self.gpu._lent_streams[handle] = self.stream
        return handle

    def explain(self, instruction: Node, error: BaseException) -> Failure | None:
        return faults.mark_lost(self.gpu, error) if faults.is_sticky(error) else None

    def launched(self, instruction: Node) -> None:
        if self.gpu._failure is not None:
            complete_launches(self, self.launches, self.gpu._failure)
            self._kept.clear()
            return
        for record in instruction.reads:
            if record.weight is not None and self._is_last_use(record):
                record.discard()
        for later in instruction.successors or ():
            if later.queue is not instruction.queue:
                self._depended_on = self.launches
        if not self._watched:
            after_unlock(self._wait_for_next_fence)
        elif len(self.in_flight) == 1:
            self._wake_watcher()

    def hurry(self, instruction: Node | None = None) -> None:
        launch = self.launches if instruction is None else self.in_flight.get(instruction, 0)
        self._awaited = max(self._awaited, launch)
        self._wake_watcher()

    def _prepare(self, instruction: Node) -> None:
        """Order `instruction` after work on other streams, and fence what came before it."""
        launches, fences = self.launches, self._fences
        # A fence made any later would make those who need it wait for this instruction too.
        if self._awaited > fences.covered or self._depended_on > fences.covered:
            fences.covering(launches, launches)
        if launches >= self._next_check:
            self._next_check = launches + _FENCE_PERIOD
            fences.covering(launches, launches)
            self._completed(fences.query_completed())
        foreign = instruction.nest is not None
        for earlier in tuple(instruction.predecessors or ()):  # a copy, to look without the lock
            foreign = foreign or earlier.queue is not instruction.queue
        if foreign:
            for other, launch in locked(partial(self._foreign_launches, instruction)):
                self._wait_for(other, launch)

    def _foreign_launches(self, instruction: Node) -> list[tuple[Any, int | None]]:
        found: list[tuple[Any, int | None]] = []
        for earlier in instruction.predecessors or ():
            other = earlier.queue.launcher
            if other is not self and other is not None and earlier in other.in_flight:
                found.append((other, other.in_flight[earlier]))
        for holder in instruction.nest.holders if instruction.nest else ():
            if holder.queue.launcher not in (self, None):
                found.append((holder.queue.launcher, None))  # all that it has launched so far
        return found

    def _wait_for(self, other: CudaLauncher, launch: int | None) -> None:
        """Have the device hold this stream until `other` has completed `launch`."""
        if launch is not None and launch <= self._waited_for.get(other, 0):
            return
        try:
            fence = other._fences.covering(launch, other.launches)
        except faults.CUDA_ERRORS as error:
            faults.mark_lost(other.gpu, error)  # which spoils what this instruction was to read
            return
        if fence is not None:
            self.stream.wait_event(fence.event)
            self._waited_for[other] = fence.through

    def _is_last_use(self, record: Record) -> bool:
        """Whether its memory can go back to CuPy's pool before the device has finished with it.

        The pool hands it out again on the stream that allocated it, so that is safe only if every
        use is queued there. Otherwise it is kept until its instructions are complete.
        """
        assert record.weight is not None
        if not record.weight.orphaned or record.weight.home is not self:
            return False
        users = itertools.chain(record.readers or (), [record.writer] if record.writer else [])
        return all(user in self.in_flight for user in users)

    def _run_without_watcher(self, refusal: BaseException) -> None:
        """If no thread can be started, the stream's own thread waits for each launch."""
        self._watched = False
        self._watcher_ended.set()

    def _watch(self, thread: threading.Thread | None) -> None:
        self._watcher = thread
        try:
            self._watch_until_closed()
        finally:
            self._watcher_ended.set()

    def _watch_until_closed(self) -> None:
        name_this_thread(f"af-wait-{self.gpu.index}")
        with contextlib.suppress(*faults.CUDA_ERRORS):  # the first wait reports the same error
            cupy.cuda.Device(self.gpu.index).use()
        while not self._closing and self.gpu._failure is None:
            launches = self.launches
            if self._awaited > self._complete_through:
                self._wait_for_next_fence()
                continue
            woken = self._wakeup.acquire(timeout=_IDLE_TIMEOUT if self.in_flight else -1)
            if not woken and launches == self.launches:
                self._awaited = max(self._awaited, launches)

    def _wait_for_next_fence(self) -> None:
        """Sleep until the device has reached the next fence."""
        try:
            fence = self._fences.covering(self._complete_through + 1, self.launches)
            if fence is not None:
                fence.event.synchronize()
                self._completed(fence.through)
        except faults.CUDA_ERRORS as error:
            faults.mark_lost(self.gpu, error)

    def _completed(self, through: int) -> None:
        if through > self._complete_through:
            if self._timer is not None:
                self._timer.report(through)
            self._fences.recycle(through)
            change(self._retire, through)

    def _retire(self, through: int) -> None:
        self._complete_through = max(self._complete_through, through)
        for instruction in list(self._kept):
            if self.in_flight.get(instruction, through + 1) <= through:
                del self._kept[instruction]
        complete_launches(self, through)

    def _wake_watcher(self) -> None:
        with contextlib.suppress(RuntimeError):  # a wake-up is pending already
            self._wakeup.release()


def running_launcher() -> CudaLauncher:
    """For code that an instruction runs on a GPU stream."""
    worker = current_worker()
    launcher = worker and worker.launcher
    assert isinstance(launcher, CudaLauncher)
    return launcher
