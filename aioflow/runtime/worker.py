"""A stream's thread: one uvloop loop that drains a lane's ready instructions."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import Coroutine
from contextvars import Context
from time import monotonic
from types import CoroutineType
from typing import TYPE_CHECKING, Any

import uvloop

from aioflow.runtime import execution, host, scheduler, spawning, threads
from aioflow.runtime.context import SPENT, this_thread
from aioflow.runtime.ledger import change, effects, flush, hooks, ledger, lock, locked
from aioflow.runtime.states import READY, USER
from aioflow.runtime.wakeups import Latch

if TYPE_CHECKING:
    from aioflow.runtime.instruction import Instruction
    from aioflow.runtime.lane import Lane

# Python hands the GIL over only after 5 ms. A draining stream offers it this often instead.
_SLICE = 0.001
_LINGER = 0.005
_LONGEST_TURN = 0.02
_STRAY_TASK_PATIENCE = 1.0
_LAST_STEPS_PATIENCE = 1.0

acquire, release = lock.acquire, lock.release


class Worker:
    """`current`, `successor`, `blocked_on` and `dismissed` are guarded by the ledger's lock."""

    def __init__(self, lane: Lane, slot: int) -> None:
        self.lane = lane
        self.slot = slot
        self.launcher = lane.new_launcher() if lane.new_launcher is not None else None
        self.current: Instruction[Any] | None = None
        self.successor: Instruction[Any] | None = None
        self.blocked_on: Instruction[Any] | None = None
        self.dismissed = False
        self.since = 0.0  # when `current` began; this and the next are written by its own thread
        self.busy_since = 0.0  # when it woke; zero while it is idle
        self.loop: asyncio.AbstractEventLoop | None = None
        self.thread: threading.Thread | None = None
        self._stopped = False
        self._lingering = False
        self._bell = threading.Lock()
        self._bell.acquire()
        self._context = Context()  # so that the loop keeps no waker's variables alive
        self._claim = threading.Lock()
        self._ended = Latch()

    def start(self) -> None:
        """Start the thread. If an interrupt makes this happen twice, the second ends at once."""
        name = f"aioflow-{self.lane.name}-{self.slot}"
        spawning.start_daemon(self._main, name, self._refused)

    def _refused(self, refusal: BaseException) -> None:
        if self._claim.acquire(blocking=False):
            change(threads.give_up, self, refusal)
            self._ended.set()

    def wake(self) -> None:
        if self._lingering:
            try:  # noqa: SIM105 (suppress costs 1 µs)
                self._bell.release()
            except RuntimeError:
                pass
        else:
            self._post_drain()

    def _post_drain(self) -> None:
        if self.loop is not None:  # one that is still starting drains by itself
            with contextlib.suppress(RuntimeError):  # it has ended
                self.loop.call_soon_threadsafe(self._drain, context=self._context)

    def is_alive(self) -> bool:
        return self.thread is not None and self.thread.is_alive()

    def join(self, timeout: float) -> bool:
        """Wait for the thread to end; False if it has not."""
        timeout = max(timeout, 0)
        if this_thread.worker is self or not self._ended.wait(timeout):
            return False
        if self.thread is not None:
            self.thread.join(_LAST_STEPS_PATIENCE)
        return True

    def _main(self, thread: threading.Thread | None) -> None:
        if not self._claim.acquire(blocking=False):
            return
        if locked(lambda: ledger.workers.get(self.slot)) is not self:
            return  # an interrupt came before it was registered
        self.thread = thread
        this_thread.worker = self
        try:
            if self.launcher is not None:
                self.launcher.open()
            loop = uvloop.new_event_loop()
        except Exception as refusal:
            if self.launcher is not None:
                self.launcher.close()
            change(threads.give_up, self, refusal)
            self._ended.set()
            return
        try:
            host.name_this_thread(f"af-{self.lane.name}")
            if self.lane.pooled or (self.lane.named and self.launcher is None):
                host.give_way_to_waking_threads()
            self.loop = loop
            loop.call_soon(self._drain, context=self._context)
            while True:
                # Neither user code that stops the loop nor a stray task's exit ends the stream.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    loop.run_forever()
                if self.dismissed:
                    break
            loop.run_until_complete(_end_stray_tasks())
        finally:
            loop.close()
            if self.launcher is not None:
                self.launcher.close()
            change(threads.remove, self)
            self._ended.set()

    def _drain(self) -> None:
        """Work until there is nothing to do, or the loop is due a turn."""
        turn_due = monotonic() + _LONGEST_TURN
        while not self.dismissed:
            self.since = self.busy_since = monotonic()
            self._run_ready()
            self.lane.busy_seconds += self.since - self.busy_since
            self.busy_since = 0.0
            # More work often follows at once, and a lock wakes us 20 µs sooner than the loop does.
            if not self.lane.pooled or monotonic() > turn_due or not self._linger():
                break
        hooks.share_cores()
        if self.dismissed and not self._stopped and self.loop is not None:
            self._stopped = True
            self.loop.stop()

    def _linger(self) -> bool:
        """Wait a moment for more work; False if none came."""
        self._lingering = True
        if self not in ledger.awake and not self.dismissed:
            self._bell.acquire(True, _LINGER)
        self._lingering = False
        return self in ledger.awake

    def _run_ready(self) -> None:
        lane, launcher = self.lane, self.launcher
        call = execution.call if launcher is None else launcher.call
        finish = scheduler.finish if launcher is None else scheduler.launch
        while lane.chores:
            with contextlib.suppress(IndexError):
                lane.chores.popleft()()
        acquire()  # half the cost of `with`, and no signal is ever handled on this thread
        try:
            current = lane.take(self) if self in ledger.awake else None  # else woken twice
        finally:
            release()
        if effects:
            flush()
        hooks.share_cores()
        self.since = now = monotonic()
        slice_end = now + _SLICE
        while current is not None:
            value, failure = call(current)
            if type(value) is CoroutineType and current._kind == USER:
                self._hand_over(current, value)
                return
            current._context = SPENT
            now = monotonic()
            if (tracer := hooks.tracer) is not None:
                tracer(current, failure, self, self.since, now)
            self.since = now
            lane.completed += 1
            tired = now > slice_end
            acquire()
            try:
                finish(current, value, failure, self)
                if tired and not lane.pooled and (self.successor or lane.ready):
                    self._yield_to_loop()
                    current = None
                else:
                    current = lane.take(self)
            finally:
                release()
            value = failure = None
            if effects:
                flush()
            if tired and self in ledger.awake:
                time.sleep(1e-6)  # a real sleep: merely dropping the GIL would win it straight back
                hooks.share_cores()
                self.since = now = monotonic()
                slice_end = now + _SLICE

    def _yield_to_loop(self) -> None:
        """Give this stream's coroutines and timers a turn. Called under the lock."""
        if self.successor is not None:
            self.lane.enqueue(self.successor)
        self.current = self.successor = None
        effects.append(self.wake)

    def _hand_over(self, started: Instruction[Any], coroutine: Coroutine[Any, Any, Any]) -> None:
        """Run `coroutine` as a task: here, or from a pool on the thread kept for coroutines."""
        home = self.lane.coroutines
        with lock:
            self.current = None
            effects.append(self.wake)  # by way of the loop, so the task takes its first step first
            if home is not None and not home.workers and threads.has_room():
                home.add_worker()
            moving = home is not None and bool(home.workers) and not started._cancelling
            if home is not None and moving:
                started._function, started._state = execution.Unstarted(coroutine), READY
                scheduler.move(started, home)
        if not moving:
            assert self.loop is not None
            self.loop.create_task(
                execution.drive(started, coroutine), name=started.name, context=started._context
            )
        flush()


async def _end_stray_tasks() -> None:
    """Cancel the tasks that instructions left behind on this loop."""
    strays = asyncio.all_tasks() - {asyncio.current_task()}
    for task in strays:
        task.cancel()
    if strays:
        await asyncio.wait(strays, timeout=_STRAY_TASK_PATIENCE)
    await asyncio.get_running_loop().shutdown_asyncgens()
