"""One-shot signals from a stream's thread to a waiter. Calling one twice is harmless."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from contextvars import Context
from time import monotonic
from typing import Any

# A signal that comes just before a wait, or to another thread, is handled only when the wait ends.
_SIGNAL_PERIOD = 0.1


class ThreadWakeup:
    __slots__ = ("_gate",)

    def __init__(self) -> None:
        self._gate = threading.Lock()
        self._gate.acquire()

    def __call__(self) -> None:
        try:  # noqa: SIM105 (suppress costs 1 µs)
            self._gate.release()
        except RuntimeError:
            pass

    def wait(self, timeout: float | None) -> bool:
        if timeout is None or timeout > threading.TIMEOUT_MAX:
            while not self._gate.acquire(True, _SIGNAL_PERIOD):
                pass
            return True
        deadline = monotonic() + timeout
        while not self._gate.acquire(True, min(max(timeout, 0), _SIGNAL_PERIOD)):
            if (timeout := deadline - monotonic()) <= 0:
                return False
        return True


class Latch:
    """Like `threading.Event`, whose `set` can block for good after Ctrl-C in its `wait`."""

    __slots__ = ("_is_set", "_wakeup")

    def __init__(self) -> None:
        self._is_set = False
        self._wakeup = ThreadWakeup()

    def set(self) -> None:
        self._is_set = True
        self._wakeup()

    def wait(self, timeout: float) -> bool:
        if not self._is_set and self._wakeup.wait(timeout):
            self._wakeup()  # for the next waiter
        return self._is_set


class TaskWakeup:
    """What an asyncio task accepts in place of a future; yield it to suspend the task.

    A real future needs one turn of the loop to be set and another to resume the task. This resumes
    it in one, which saves up to a tenth of a round trip.
    """

    __slots__ = ("_arm", "_asyncio_future_blocking", "_cancelled", "_loop", "_resume", "_turn")

    def __init__(self, arm: Callable[[TaskWakeup], object]) -> None:
        """`arm` is called once the task is suspended, and must see that this is called later."""
        self._loop = asyncio.get_running_loop()
        self._arm = arm
        self._asyncio_future_blocking = True
        self._cancelled: tuple[Any, ...] | None = None
        self._turn = [True]  # popped by whichever comes first, the signal or a cancellation

    def __call__(self) -> None:
        try:
            del self._turn[0]
            callback, context = self._resume
            self._loop.call_soon_threadsafe(callback, self, context=context)
        except (IndexError, RuntimeError):  # already resumed, or its loop has closed
            pass

    def task(self) -> Any:
        """The task that it suspends."""
        return getattr(self._resume[0], "__self__", None)

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self._loop

    def add_done_callback(self, callback: Callable[[Any], object], *, context: Context) -> None:
        self._resume = callback, context
        self._arm(self)

    def cancel(self, msg: Any = None) -> bool:
        # The task resumes on this same thread, so it is sure to see this.
        self._cancelled = () if msg is None else (msg,)
        self()
        return True

    def done(self) -> bool:
        return not self._turn

    def cancelled(self) -> bool:
        return self._cancelled is not None

    def result(self) -> None:
        if self._cancelled is not None:
            raise asyncio.CancelledError(*self._cancelled)
