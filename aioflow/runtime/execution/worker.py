"""A worker's thread. A stream's runs a uvloop loop; one of a pool runs plain functions only."""

from __future__ import annotations

import gc
import threading
import time
from collections.abc import Callable
from contextvars import Context
from functools import partial
from types import CoroutineType
from typing import Any, Final

from aioflow._platform import (
    clear_our_callers,
    give_way_to_waking_threads,
    name_this_thread,
    set_running_loop,
    start_daemon,
)
from aioflow.runtime.context import this_thread
from aioflow.runtime.core.failure import Failure
from aioflow.runtime.core.node import RUNNING, USER, WAITING, Node
from aioflow.runtime.core.record import record_for_result
from aioflow.runtime.core.run_queue import RunQueue, Worker
from aioflow.runtime.errors import AioflowError, ThreadLimitError
from aioflow.runtime.execution import coroutines
from aioflow.runtime.execution.call import call
from aioflow.runtime.execution.wakeups import Latch
from aioflow.runtime.lifecycle.hooks import hooks
from aioflow.runtime.session_state import change, change_core, enter, leave, locked, scheduler

# Python hands the GIL over only after 5 ms. A draining stream offers it this often instead.
_SLICE: Final = 0.001
_LAST_STEPS_TIMEOUT: Final = 1.0
_RECLAIM_TIMEOUT: Final = 1.0

_Coroutine: Final[Any] = CoroutineType
_hooks: Final[Any] = hooks
_monotonic: Final[Any] = time.monotonic

departing: list[ThreadWorker] = []  # removed from the pool, thread still alive; under the lock


class ThreadWorker(Worker):
    """A worker and its thread. It sleeps on a plain lock, `bell`: the quickest way to be woken."""

    def __init__(self, queue: RunQueue, slot: int) -> None:
        super().__init__(queue, slot)
        self.since = 0.0  # when `current` began; this and the next are written by its own thread
        self.busy_since = 0.0  # when it woke; zero while it is idle
        self.thread: Any = None
        self.loop: Any = None
        self.bell: Any = threading.Lock()
        self._ended = Latch()

    def start(self) -> None:
        start_daemon(self._main, f"aioflow-{self.queue.name}-{self.slot}", self._refused)

    def wake(self) -> None:
        try:  # noqa: SIM105 (suppress is interpreted)
            self.bell.release()
        except RuntimeError:  # it has been woken already
            pass

    def is_alive(self) -> bool:
        return self.thread is not None and bool(self.thread.is_alive())

    def join(self, timeout: float) -> bool:
        """Wait for the thread to end; False if it has not."""
        if this_thread.worker is self or not self._ended.wait(max(timeout, 0.0)):
            return False
        if self.thread is not None:
            self.thread.join(_LAST_STEPS_TIMEOUT)
        return True

    def open(self) -> None:
        """Get what the thread needs. An error here fails the queue's work."""

    def serve(self) -> None:
        """Work until dismissed."""
        while not self.dismissed:
            self.drain()
            self.bell.acquire()

    def drain(self) -> None:
        """Work until there is nothing to do, or the loop is due a turn."""
        self.since = self.busy_since = _monotonic()
        self._run_ready()
        self.queue.busy_seconds += self.since - self.busy_since
        self.busy_since = 0.0
        _hooks.share_cores()

    def run(self, node: Node) -> Any:
        return call(node) if self.launcher is None else self.launcher.call(node)

    def take(self) -> Node | None:
        enter()
        try:
            return scheduler.take(self) if self.awake else None  # else it was woken twice
        finally:
            leave()

    def take_over(self, node: Node, coroutine: Any) -> None:
        """The function of `node` returned a coroutine: move it to the coroutine stream."""
        node.function, node.is_coroutine = coroutines.Unstarted(coroutine), True
        change(self._pass_on, node)

    def _pass_on(self, node: Node) -> None:
        scheduler.pool.pause(self)
        scheduler.move(node, coroutine_queue)
        if node.cancelling:
            scheduler.abort(node, Failure(scheduler, node, None))

    def _run_ready(self) -> None:
        queue = self.queue
        self._run_subtasks()
        node = self.take()
        if node is not None:
            _hooks.share_cores()
            self.since = _monotonic()
        slice_end = self.since + _SLICE
        while node is not None:
            outcome = self.run(node)
            if type(outcome) is _Coroutine and node.kind == USER:
                self.take_over(node, outcome)
                return
            failure = outcome if isinstance(outcome, Failure) else None
            if failure is None:
                if node.kind == USER:
                    node.result = record_for_result(outcome)
            elif failure.error is not None:
                clear_our_callers(failure.error)
            now: float = _monotonic()
            if (tracer := _hooks.tracer) is not None:
                tracer(node, failure, self, self.since, now)
            self.since = now
            queue.completed += 1
            slice_over = now > slice_end
            node = self._finish(node, outcome if failure is None else None, failure, slice_over)
            outcome = failure = None
            if slice_over and self.awake:
                time.sleep(1e-6)  # a real sleep: merely dropping the GIL would win it straight back
                _hooks.share_cores()
                self.since = _monotonic()
                slice_end = self.since + _SLICE

    def _finish(
        self, ran: Node, value: Any, failure: Failure | None, slice_over: bool
    ) -> Node | None:
        """End `ran`, and take the next node unless the loop needs a turn."""
        queue = self.queue
        enter()
        try:
            if self.launcher is None:
                scheduler.finish(ran, value, failure, self)
            else:
                scheduler.launch(ran, value, failure, self)
            more = self.successor is not None or queue.ready > 0
            if more and self.loop is not None and (slice_over or queue.subtasks):
                scheduler.pool.pause(self)
                return None
            return scheduler.take(self)
        finally:
            leave()

    def _run_subtasks(self) -> None:
        subtasks = self.queue.subtasks
        while subtasks:
            try:
                subtask = subtasks.popleft()
            except IndexError:  # another worker took it
                return
            subtask()

    def _main(self, thread: Any) -> None:
        self.thread = thread
        this_thread.worker = self
        try:
            if self.launcher is not None:
                self.launcher.open()
            self.open()
        except Exception as refusal:
            if self.launcher is not None:
                self.launcher.close()
            self._refused(refusal)
            return
        try:
            name_this_thread(f"af-{self.queue.name}")
            if self.queue.pooled or (self.queue.named and self.launcher is None):
                give_way_to_waking_threads()
            self.started = True
            self.serve()
        finally:
            if self.launcher is not None:
                self.launcher.close()
            change(self._remove)
            self._ended.set()

    def _refused(self, refusal: Any) -> None:
        change(self._give_up, refusal)
        self._ended.set()

    def _remove(self) -> None:
        scheduler.pool.remove(self)
        departing[:] = [each for each in [*departing, self] if each.is_alive()]

    def _give_up(self, cause: Any) -> None:
        """It could not start: see that no work waits for it."""
        queue = self.queue
        self._remove()
        if any(other.blocked_on is None for other in queue.workers):
            return
        for stranded in list(scheduler.pending):
            if stranded.queue is queue and stranded.state < RUNNING:
                error = ThreadLimitError(f"no thread could start for {queue.describe()}: {cause}")
                reason = cause if isinstance(cause, AioflowError) else error
                scheduler.abort(stranded, Failure(scheduler, stranded, reason).report())
        if not queue.workers:
            queue.drop_ready()


class LoopWorker(ThreadWorker):
    """Drains its queue from a callback on its loop, between the steps of its coroutines."""

    def __init__(self, queue: RunQueue, slot: int) -> None:
        super().__init__(queue, slot)
        self._context = Context()  # so that the loop keeps no waker's variables alive
        self._stopped = False
        self._behind_task = False

    def wake(self) -> None:
        if self.loop is not None:  # one that is still starting drains by itself
            try:  # noqa: SIM105 (suppress is interpreted)
                self.loop.call_soon_threadsafe(self._on_loop, context=self._context)
            except RuntimeError:  # it has ended
                pass

    def open(self) -> None:
        self.loop = coroutines.new_loop()

    def serve(self) -> None:
        self.loop.call_soon(self._on_loop, context=self._context)
        coroutines.run_loop(self.loop, lambda: self.dismissed)

    def run(self, node: Node) -> Any:
        """Only on a stream that the user named does a plain function see the loop."""
        named = self.queue.named and self.queue.owner == "stream"
        if named or node.kind != USER or node.is_coroutine:
            return super().run(node)
        set_running_loop(None)
        try:
            return super().run(node)
        finally:
            set_running_loop(self.loop)

    def take_over(self, node: Node, coroutine: Any) -> None:
        coroutines.start(node, self.loop, coroutine)
        # Work starts in issue order, so the next node waits for the task's first step.
        self._behind_task = True
        self.loop.call_soon(self._after_task, context=self._context)
        change_core(self._pause)

    def _pause(self) -> None:
        scheduler.pool.pause(self)

    def _after_task(self) -> None:
        self._behind_task = False

    def _on_loop(self) -> None:
        if not self.dismissed and not self._behind_task:
            self.drain()
        if self.dismissed and not self._stopped:
            self._stopped = True
            self.loop.stop()


def new_queue(
    name: str,
    callsite: list[Any] | None = None,
    pooled: bool = False,
    new_launcher: Callable[[], Any] | None = None,
    follows_launches: bool = True,
    owner: str = "stream",
) -> RunQueue:
    """A queue with one thread and its loop or, if `pooled`, with a thread for each core."""
    new_worker: Any = ThreadWorker if pooled else LoopWorker
    return RunQueue(name, callsite, new_worker, pooled, new_launcher, follows_launches, owner)


# Coroutines get a thread of their own: a long function would freeze them, and one loop lets them
# share locks, queues and connections.
coroutine_queue: Final = new_queue("coroutines")
cpu_queue: Final = new_queue("cpu", pooled=True)


def create_task_early(waiting: Node) -> None:
    """Have a coroutine that is not ready await its turn as a task on its stream's loop."""
    change(_add_subtask, waiting.queue, partial(_create_task, waiting))


def _add_subtask(queue: RunQueue, subtask: Callable[[], None]) -> None:
    if queue.workers:
        queue.subtasks.append(subtask)
        scheduler.pool.wake_one(queue, 0)


def _create_task(node: Node) -> None:
    worker = this_thread.worker
    if node.state == WAITING and worker is not None:
        coroutines.await_turn(node, worker.loop)


def threads_of(queue: RunQueue | None = None) -> list[ThreadWorker]:
    """The workers of `queue`, or all whose threads have not ended."""
    workers = list(scheduler.pool.workers.values()) if queue is None else list(queue.workers)
    return [each for each in workers if isinstance(each, ThreadWorker)]


def reclaim_threads() -> bool:
    """Wait for the thread of a stream that is closing, or that only a reference cycle keeps.

    True once any has ended, even if another issuer has taken its slot since.
    """
    for collect in (False, True):
        if collect:
            gc.collect()
        leaving = locked(_leaving_if_full)
        if leaving is None:
            return True
        deadline = time.monotonic() + _RECLAIM_TIMEOUT
        while leaving and time.monotonic() < deadline:
            if scheduler.pool.has_room() or any(each.join(0.0) for each in leaving):
                return True
            time.sleep(0.001)
    return False


def _leaving_if_full() -> list[ThreadWorker] | None:
    if scheduler.pool.has_room():
        return None
    return [each for each in threads_of() if each.dismissed or each.queue.closing]
