"""A forked child gets a fresh session: the parent's threads do not exist there."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import threading
import traceback
from typing import TYPE_CHECKING, Any, NoReturn

from aioflow.runtime import shutdown, threads
from aioflow.runtime.context import enclosing_instruction, entered_scope, running, this_thread
from aioflow.runtime.errors import ForkError
from aioflow.runtime.failure import Failure
from aioflow.runtime.ledger import effects, flush, hooks, ledger, lock
from aioflow.runtime.states import RETIRED

if TYPE_CHECKING:
    from aioflow.runtime.instruction import Instruction


# Only this thread's end ends the interpreter, whichever one a child calls its main thread.
_FIRST_THREAD = threading.main_thread().ident
_until_thread_ends = threading.local()


@functools.cache
def install() -> None:
    # Forking under the lock gives the child a ledger that nobody was half-way through changing.
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=_renew)
    os.register_at_fork(after_in_parent=flush)


def hold_while_forking(other: threading.RLock) -> None:
    """Have a fork wait for what `other` guards. It is taken before the ledger's lock."""
    install()  # the last to register is the first to be taken
    os.register_at_fork(
        before=other.acquire, after_in_parent=other.release, after_in_child=other.release
    )


def _renew() -> None:
    abandoned = [*ledger.pending, *ledger.deferred]
    workers = list(ledger.workers.values())
    # Never freed: closing an inherited loop would unregister descriptors of the parent's poller,
    # and the parent's coroutines must not run their `finally` blocks here.
    kept = [workers, list(effects), [(each._task, each._function) for each in abandoned]]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
    effects.clear()
    for instruction in abandoned:
        _disown(instruction)
    for worker in workers:
        worker.lane.clear()
        worker.dismissed, worker.successor = True, None
    if this_thread.worker is not None and (forker := enclosing_instruction()) is not None:
        forker._waiters = [functools.partial(_end_child, forker)]
    elif threading.get_ident() != _FIRST_THREAD and not vars(_until_thread_ends):
        _until_thread_ends.closer = shutdown.Closer()  # or our threads would keep the child alive
    this_thread.worker = None
    entered_scope.set(None)
    running.set(None)
    ledger.clear()
    threads.departing.clear()
    ledger.started = False  # the child's affinity and environment may differ
    shutdown.forget()
    # Last, so that no finalizer above could act on the parent's state.
    lock._at_fork_reinit()  # type: ignore[attr-defined]
    for renew in hooks.forked:
        renew()


def _disown(instruction: Instruction[Any]) -> None:
    error = ForkError(
        f"{instruction.name} had not finished when this process was forked; "
        "wait for it in the parent before starting the child"
    )
    failure = instruction._failure or Failure(instruction, error)
    for record in (*instruction._reads, *instruction._writes):
        record.writer = record.readers = None
        if record.weight is not None:
            record.weight.counted = 0
    for record in instruction._writes:
        if record.spoilable:
            record.failure = failure
    if not instruction._done:
        instruction._failure, instruction._done = failure, True
    instruction._state = RETIRED
    instruction._reads = instruction._writes = ()
    instruction._successors = instruction._nest = None
    instruction._lane.clear()


def _end_child(forker: Instruction[Any]) -> NoReturn:
    """The instruction that forked was this child's whole program: its stream is the parent's."""
    status = 1
    try:
        error = None if forker._failure is None else forker._failure.see()
        code = error.code if isinstance(error, SystemExit) else error
        if code is None or isinstance(code, int):
            status = code or 0
        elif isinstance(code, BaseException):
            traceback.print_exception(code)
        else:
            print(code, file=sys.stderr)
        shutdown.close(cancel=error is not None and not isinstance(error, SystemExit))
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
    finally:
        os._exit(status)
