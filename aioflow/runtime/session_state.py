"""The session's one scheduler, the lock that guards it, and the ways to change it.

- Nothing waits, starts a thread or wakes one under the lock. That goes into the scheduler's outbox,
  which whoever releases the lock empties.
- Code that finds its own thread inside the lock is a finalizer or a signal handler. It leaves the
  half-changed state alone, and puts its change in `state.backlog`, to be applied afterwards.
- Ctrl-C never splits a change: compiled code runs no signal handlers, and other code is called
  through `uninterrupted`, which defers them.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Final, TypeVar

from aioflow._platform import (
    COMPILED,
    caller_frames,
    lock_ownership_test,
    reset_lock,
    uninterrupted,
)
from aioflow.runtime.core.node import Node
from aioflow.runtime.core.run_queue import Worker
from aioflow.runtime.core.scheduler import Scheduler
from aioflow.runtime.lifecycle.hooks import hooks
from aioflow.runtime.options import Options, resolve

Result = TypeVar("Result")

lock: Final[Any] = threading.RLock()
holding_lock: Final = lock_ownership_test(lock)
_acquire: Final[Any] = lock.acquire
_release: Final[Any] = lock.release
_compiled: Final = bool(COMPILED)

scheduler: Final = Scheduler()


class State:
    """Written under `lock`, unless a comment says otherwise. Any one field may be read without."""

    def __init__(self) -> None:
        self.options: Any = None
        self.configured: dict[str, Any] = {}
        self.started = False
        self.stack_depth = 0
        self.backlog: list[Callable[[], object]] = []
        self.held = False  # a hint: the lock is taken
        self.contended = False  # a hint: a thread is waiting for the lock
        self.in_caller = False  # whether an op is running in its caller, under the lock
        # Start times of nodes that run with no worker, such as coroutines. Needs no lock.
        self.tasks: dict[Node, float] = {}
        self.next_pause = 0  # from this node number on, an issuer offers the GIL to the streams
        self.count_mark = 0  # at or above either mark, issuing consults `backpressure`
        self.bytes_mark = 0
        self.resets = 0
        self.answered_for = 0  # drains leave failures of work up to this number to a test runner
        self.shutting_down = False
        self.closed = False


state: Final = State()


def get_options() -> Options:
    """The options in force. Asking starts the session."""
    if not state.started:
        set_options(state.configured)
    options: Options = state.options
    return options


def set_options(configured: dict[str, Any]) -> None:
    """Replace all that `af.configure` has set. The values must have been checked."""
    options = resolve(configured)
    if holding_lock():  # a finalizer needs them now, and they may safely change in mid-step
        _use_options(configured, options)
    else:
        change(_use_options, configured, options)


def _use_options(configured: dict[str, Any], options: Options) -> None:
    state.configured, state.options = configured, options
    state.stack_depth = 0 if state.shutting_down else options.stack_depth
    state.next_pause = 0
    restore_marks()
    scheduler.pool.cores, scheduler.pool.max_threads = options.cores, options.max_threads
    scheduler.high_water_bytes = options.high_water_bytes
    scheduler.low_water, scheduler.low_water_bytes = state.count_mark // 2, state.bytes_mark // 2
    scheduler.outbox.extend(hooks.configured)
    state.started = True


def restore_marks() -> None:
    options = state.options
    state.count_mark = min(options.high_water, options.max_pending)
    state.bytes_mark = min(options.high_water_bytes, options.max_pending_bytes)


def capture_callsite() -> list[Any]:
    """The stack outwards from the user's line."""
    return caller_frames(state.stack_depth) if state.stack_depth else []


def capture_line() -> list[Any]:
    """`capture_callsite`, but of the user's line alone."""
    return caller_frames(1) if state.stack_depth else []


def change(step: Any, *args: Any) -> None:
    """Call `step(*args)` under the lock with signals deferred, then empty the outbox."""
    if holding_lock():
        state.backlog.append(partial(step, *args))
    else:
        uninterrupted(_apply, step, args)


def change_core(step: Any, *args: Any) -> None:
    """`change` for a step of the compiled core, which saves putting off signals: about 5 µs."""
    if _compiled and not holding_lock():
        _apply(step, args)
    else:
        change(step, *args)


def locked(action: Callable[..., Result], *args: Any) -> Result:
    """Call `action` under the lock. Unlike with `change`, Ctrl-C may cut it short and a finalizer
    may run it in the middle of a change, so it must be safe at any moment, as a snapshot is."""
    if state.closed:
        _take_back_lock()
    nested = holding_lock()
    try:
        with lock:
            return action(*args)
    except BaseException:
        release_if_leaked(nested)
        raise
    finally:
        flush()


def release_if_leaked(nested: bool) -> None:
    """After an exception from `with lock`, in which Python 3.14 may handle a signal between taking
    the lock and guarding the block. `nested` is whether this thread held it before."""
    if not nested and holding_lock():
        _release()


def has_backlog() -> bool:
    """Whether a finalizer has issued work that the records do not show yet."""
    return len(state.backlog) > 0


def is_closed() -> bool:
    """Whether exit has closed the session. A frozen daemon thread may then hold the lock."""
    return state.closed


def after_unlock(effect: Callable[[], object]) -> None:
    """Under the lock: have `effect` called once that is released."""
    scheduler.outbox.append(effect)


def enter() -> None:
    """Take the lock. Only for code that no signal can interrupt; `leave` must follow."""
    if state.held:
        state.contended = True
    try:
        _acquire()
    finally:
        state.contended = False
    state.held = True


def leave() -> None:
    state.held = False
    _release()
    if state.backlog or scheduler.outbox:
        flush()


def flush() -> None:
    """Apply the backlog and empty the outbox, unless this thread is still inside the lock."""
    outbox = scheduler.outbox
    while (outbox or state.backlog) and not holding_lock():
        if not (_compiled and _wake_next(outbox)):
            try:
                uninterrupted(_run_effects, outbox)
            finally:  # a signal may have come before anything ran
                flush()


def forget_parent() -> None:
    """Start afresh in a forked child, whose affinity and environment may differ."""
    pool = scheduler.pool
    scheduler.outbox.clear()
    scheduler.pending, scheduler.unseen, scheduler.relief_waiters = {}, {}, {}
    pool.workers, state.tasks = {}, {}
    state.backlog.clear()
    scheduler.issued = scheduler.held_bytes = pool.awake = 0
    state.next_pause = state.count_mark = state.bytes_mark = state.resets = state.answered_for = 0
    state.started = state.held = state.contended = state.shutting_down = state.closed = False


def _apply(step: Any, args: tuple[Any, ...]) -> None:
    if state.closed:
        _take_back_lock()
    enter()
    try:
        if state.backlog:
            _apply_backlog()
        step(*args)
    finally:
        leave()


def _apply_backlog() -> None:
    while state.backlog:
        state.backlog.pop(0)()


def _wake_next(outbox: deque[Any]) -> bool:
    """Whether the outbox began with a worker, which is now awake."""
    try:
        effect = outbox.popleft()
    except IndexError:
        return False
    if not isinstance(effect, Worker):
        outbox.appendleft(effect)
        return False
    effect.wake()
    return True


def _run_effects(outbox: deque[Any]) -> None:
    if state.backlog:
        _apply(_apply_backlog, ())
    while outbox:
        try:
            effect = outbox.popleft()
        except IndexError:  # another thread took it
            return
        if isinstance(effect, Worker):
            effect.wake()
        else:
            effect()


def _take_back_lock() -> None:
    """The interpreter's end freezes daemon threads wherever they are, even inside the lock."""
    if sys.is_finalizing() and not holding_lock():
        reset_lock(lock)
