"""Exit: set `shutting_down`, end pending work and threads, free memory, print unseen failures.

Python first runs threading's exit hooks, then joins non-daemon threads, then runs `atexit`
handlers. The flag is set and pending work finished in the first phase, while executors and the
files that `atexit` handlers remove still exist. The session closes in the last, so that those
threads and handlers can still issue work. Our threads are daemons: a stuck one holds nothing up.
"""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
from collections.abc import Callable
from functools import partial

from aioflow import _platform
from aioflow.runtime import waiting
from aioflow.runtime.callsite import format_line
from aioflow.runtime.core.failure import Failure, describe_unseen
from aioflow.runtime.core.node import FETCH, RUNNING, Node
from aioflow.runtime.errors import ClosedError, InstructionCancelled
from aioflow.runtime.execution import background
from aioflow.runtime.lifecycle import session
from aioflow.runtime.lifecycle.hooks import hooks
from aioflow.runtime.session_state import change, scheduler, state

_MOST_NAMED = 20


class _Exit:
    """Owned by the thread that ends the process."""

    def __init__(self, inherited_error: BaseException | None = None) -> None:
        self.inherited_error = inherited_error  # the parent's, which did not end this process
        self.hurried = False  # work has been cancelled, so every further wait has a limit
        self.stuck = False  # a limit has passed, so nothing waits again
        self.interrupted = False  # by a Ctrl-C that nothing caught
        self.program_ended = False  # said by a runner, which finishes the work before it exits
        self.done = False


_exit = _Exit()


def is_shutting_down() -> bool:
    """Whether the process has begun to exit. Long-running instructions should then return."""
    return state.shutting_down


def close_session(*, cancel: bool) -> None:
    """Do the whole orderly exit now. No work is admitted afterwards."""
    if _exit.done:
        return
    _exit.done = True
    _begin()
    with contextlib.suppress(KeyboardInterrupt):
        for hook in hooks.close_background:
            hook()
    state.closed = True  # issuers check it under the lock, which listing their work takes
    if not state.started:
        return
    with contextlib.suppress(KeyboardInterrupt):
        _end_pending_work(cancel=cancel)
        if _exit.stuck:
            _abandon_stuck_work()
        else:
            _name_stuck(background.block_for_ends())
        for hook in (*hooks.close_graphs, *hooks.close_communicators):
            hook()
        timeout = 0 if _exit.stuck else state.options.shutdown_timeout
        session.join(session.dismiss_unused_threads(), timeout)
        if not scheduler.pending:
            session.release_memory()
    for hook in hooks.closed:
        with contextlib.suppress(KeyboardInterrupt):
            hook()
    if report := describe_unseen(list(scheduler.unseen)):
        _say(report)


def limit_exit_wait() -> None:
    """Have exit wait no longer than `shutdown_timeout`, as after an uncaught exception."""
    _exit.hurried = True


def is_exiting_badly() -> bool:
    """Whether the process is exiting with a time limit, as after an uncaught exception."""
    return state.shutting_down and _exit.hurried


def note_program_end() -> None:
    """The main thread will issue nothing more until the pending work is done."""
    _exit.program_ended = True


def only_finishing_work() -> bool:
    """Whether the program has ended, with all the threads that Python would wait for."""
    return (state.shutting_down or _exit.program_ended) and not lasting_threads()


def install_exit_hooks() -> None:
    """Register the exit hooks. Done on import, so that later `atexit` handlers run before ours."""
    _platform.keep_interrupts_in_finalizers(unless=is_shutting_down)
    try:
        _platform.before_threads_are_joined(_first_phase)
    except RuntimeError:  # imported during exit
        _begin()
        # A handler registered by another is never called, but is dropped after the last has run.
        atexit.register(_Closer())
    else:
        atexit.register(_last_phase)


def forget() -> None:
    """Start afresh in a forked child."""
    global _exit
    _exit = _Exit(getattr(sys, "last_value", None))


class _Closer:
    """Closes the session when it is called or dropped, for ends that run no exit hook."""

    def __call__(self) -> None:
        _last_phase()

    __del__ = __call__


def _begin() -> None:
    if not state.shutting_down:
        state.shutting_down = True
        state.stack_depth = 0
        threading.excepthook = partial(_quiet_excepthook, threading.excepthook)


def _quiet_excepthook(
    report: Callable[[threading.ExceptHookArgs], object], ending: threading.ExceptHookArgs
) -> None:
    """Print no traceback for a daemon thread that fails only because of the exit. If the thread
    were frozen while printing, the interpreter would abort."""
    caused_by_exit = issubclass(ending.exc_type, (ClosedError, InstructionCancelled))
    if not (caused_by_exit and ending.thread is not None and ending.thread.daemon):
        report(ending)


def _first_phase() -> None:
    cancel = _ended_badly()
    _exit.interrupted = cancel and type(getattr(sys, "last_value", None)) is KeyboardInterrupt
    _begin()
    if state.started and not _exit.done:
        background.pause()
        _end_pending_work(cancel=cancel)
    if _exit.stuck:  # later work could wait behind it for ever, and Python for that work's thread
        close_session(cancel=True)
    elif _skips_atexit():
        if lasting_threads():
            threading.Thread(target=_close_after_threads, name="aioflow-exit", daemon=False).start()
        else:
            _last_phase()


def _last_phase() -> None:
    # If work was cancelled, what is pending now came from clean-up code: it may run, for a time.
    close_session(cancel=False)
    if _exit.interrupted:
        _platform.end_by_sigint()


def _close_after_threads() -> None:
    while threads := lasting_threads():
        threads[0].join()
    _last_phase()


def lasting_threads() -> list[threading.Thread]:
    """The other threads that Python waits for."""
    ours = threading.current_thread(), threading.main_thread()
    alive = filter(threading.Thread.is_alive, [t for t in threading.enumerate() if not t.daemon])
    return [thread for thread in alive if thread not in ours]


def _end_pending_work(*, cancel: bool) -> None:
    if not cancel and not _exit.hurried:
        try:
            waiting.block_for_all(waiting.issued_so_far())
            return
        except KeyboardInterrupt:
            cancel = True
            _say("interrupted while finishing pending work at exit; cancelling the rest")
    _exit.hurried = True
    try:
        unfinished = session.pending_work(cancel=cancel)
        if not _exit.stuck:
            _exit.stuck = not waiting.block_for_all(unfinished, state.options.shutdown_timeout)
    except KeyboardInterrupt:
        _exit.stuck = True


def _abandon_stuck_work() -> None:
    left = waiting.issued_so_far()()
    _name_stuck([each for each in left if each.kind != FETCH])
    change(_release_waiters, left)


def _name_stuck(stuck: list[Node]) -> None:
    stuck.sort(key=lambda each: each.state < RUNNING)
    lines = [
        f"  {each.name!r} ({'running' if each.state >= RUNNING else 'waiting'} on stream "
        f"{each.queue.name!r}), issued at {format_line(each.callsite)}"
        for each in stuck[:_MOST_NAMED]
    ]
    if stuck:
        _say(f"exiting with {len(stuck)} instruction(s) stuck:\n" + "\n".join(lines))


def _release_waiters(abandoned: list[Node]) -> None:
    """Streams freeze when the interpreter ends, so a wait for their work would never return."""
    for each in abandoned:
        scheduler.cancel(each)
        if not each.done:
            error = InstructionCancelled(f"{each.name} was abandoned at exit, as it did not end")
            scheduler.settle(each, Failure(scheduler, each, error))


def _ended_badly() -> bool:
    """Whether an uncaught exception ended the program; at a prompt it would not have."""
    if not state.shutting_down and (failed := _platform.multiprocessing_child_failed()) is not None:
        return failed
    error = getattr(sys, "last_value", None)
    interactive = hasattr(sys, "ps1") or sys.flags.inspect
    return error is not None and error is not _exit.inherited_error and not interactive


def _skips_atexit() -> bool:
    """Whether this is a forked child of `multiprocessing`, which ends with `os._exit`."""
    module = sys.modules.get("multiprocessing")
    return (
        module is not None
        and module.parent_process() is not None
        and module.get_start_method(allow_none=True) != "spawn"
    )


def _say(text: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr is gone or closed
        sys.stderr.write(f"aioflow: {text}\n")
        sys.stderr.flush()
