"""The end of the process, in order: flag, pending work, threads, memory, unseen failures.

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

from aioflow.runtime import failure, origin, session, waiting
from aioflow.runtime.ledger import ledger
from aioflow.runtime.states import RUNNING

_MOST_NAMED = 20


class _Exit:
    """Owned by the thread that ends the process."""

    def __init__(self) -> None:
        self.hurried = False  # work has been cancelled, so every further wait has a limit
        self.handled = 0  # the last instruction that an earlier phase has dealt with
        self.done = False


_exit = _Exit()


def is_shutting_down() -> bool:
    """Whether the process has begun to exit. Long-running instructions should then return."""
    return ledger.shutting_down


def close(*, cancel: bool) -> None:
    """Do the whole orderly exit now. No work is admitted afterwards."""
    if _exit.done:
        return
    _exit.done = True
    _begin()
    ledger.closed = True  # issuers check it under the lock, which listing their work takes
    if not ledger.started:
        return
    try:
        _end_pending_work(cancel=cancel)
        _name_stuck_work()
        session.join(session.dismiss_unused_threads(), ledger.options.shutdown_timeout)
        if not ledger.pending:
            session.release_memory()
    finally:
        if report := failure.describe_unseen(list(ledger.unseen)):
            _say(report)


def install() -> None:
    """Register the exit hooks. Done on import, so that later `atexit` handlers run before ours."""
    atexit.register(_last_phase)
    try:
        # Its hook stops all executors, and hooks run last first: ours must be registered later.
        import concurrent.futures.thread  # noqa: F401

        threading._register_atexit(_first_phase)  # type: ignore[attr-defined]
    except RuntimeError:  # imported during exit
        _begin()


def forget() -> None:
    """Start afresh in a forked child."""
    global _exit
    _exit = _Exit()


def _begin() -> None:
    ledger.shutting_down = True
    ledger.stack_depth = 0


def _first_phase() -> None:
    _begin()
    if _skips_atexit():
        close(cancel=_ended_badly())
    elif ledger.started and not _exit.done:
        _end_pending_work(cancel=_ended_badly())


def _last_phase() -> None:
    # After a bad end, what is pending now came from clean-up code: it may run, for a time.
    close(cancel=False)


def _end_pending_work(*, cancel: bool) -> None:
    first, _exit.handled = _exit.handled, ledger.issued
    try:
        if not cancel and not _exit.hurried:
            waiting.block_for_all(waiting.issued_so_far())
            return
    except KeyboardInterrupt:
        cancel, first = True, 0
    _exit.hurried = True
    with contextlib.suppress(KeyboardInterrupt):
        session.pending_work(cancel=cancel)
        unfinished = waiting.issued_between(first, ledger.issued)
        waiting.block_for_all(unfinished, ledger.options.shutdown_timeout)


def _name_stuck_work() -> None:
    left = waiting.issued_so_far()()
    if not left:
        return
    left.sort(key=lambda each: each._state < RUNNING)
    lines = [
        f"  {each.name!r} ({'running' if each._state >= RUNNING else 'waiting'} on stream "
        f"{each._lane.name!r}), issued at {origin.format_line(each._origin)}"
        for each in left[:_MOST_NAMED]
    ]
    _say(f"exiting with {len(left)} instruction(s) stuck:\n" + "\n".join(lines))


def _ended_badly() -> bool:
    """Whether an uncaught exception ended the program; at a prompt it would not have."""
    interactive = hasattr(sys, "ps1") or sys.flags.inspect
    return getattr(sys, "last_value", None) is not None and not interactive


def _skips_atexit() -> bool:
    """Whether this is a forked child of `multiprocessing`, which ends with `os._exit`."""
    module = sys.modules.get("multiprocessing")
    return (
        module is not None
        and module.parent_process() is not None
        and module.get_start_method(allow_none=True) != "spawn"
    )


def _say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"aioflow: {text}", file=sys.stderr, flush=True)
