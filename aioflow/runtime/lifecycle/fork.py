"""A forked child gets a fresh session: the parent's threads do not exist there."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from aioflow._platform import forget_unfinished_imports, never_free, reset_lock, wait_for_imports
from aioflow.runtime import waiting
from aioflow.runtime.context import current_node, entered_scope, running, this_thread
from aioflow.runtime.core.failure import Failure
from aioflow.runtime.core.node import FETCH, KERNEL, RETIRED, RUNNING, TINY, USER, Node
from aioflow.runtime.errors import ForkError
from aioflow.runtime.execution.worker import departing, threads_of
from aioflow.runtime.lifecycle import shutdown
from aioflow.runtime.lifecycle.hooks import hooks
from aioflow.runtime.session_state import (
    flush,
    forget_parent,
    holding_lock,
    lock,
    locked,
    scheduler,
    state,
)

# Only this thread's end ends the interpreter, whichever one a child calls its main thread.
_FIRST_THREAD = threading.main_thread().ident
_until_thread_ends = threading.local()
_before_fork: list[Callable[[], None]] = []
_POLL_PERIOD = 0.02


@functools.cache
def install_fork_hooks() -> None:
    os.register_at_fork(after_in_child=forget_unfinished_imports)
    # Forking under the lock gives the child a scheduler that nobody was half-way through changing.
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=_renew)
    os.register_at_fork(after_in_parent=flush)
    _finish_ops_first()


def hold_while_forking(other: threading.RLock) -> None:
    """Have a fork wait for what `other` guards. It is taken before the session's lock."""
    install_fork_hooks()  # the last to register is the first to be taken
    os.register_at_fork(
        before=other.acquire, after_in_parent=other.release, after_in_child=other.release
    )
    _finish_ops_first()


def _finish_ops_first() -> None:
    """Have a fork finish ops and imports before it takes any lock, since they may need one.

    Hooks run in reverse order, so this is registered again after each lock. Only the newest acts.
    """

    def before() -> None:
        if _before_fork[-1] is before:
            _finish_ops()
            wait_for_imports()

    _before_fork.append(before)
    os.register_at_fork(before=before)


def _finish_ops() -> None:
    """Let the CPU's ops end, so that a server which forks its workers gives them whole weights.

    Users' functions are not waited for, nor ops behind them: they may be waiting for the child.
    """
    if not scheduler.pending or state.closed or holding_lock() or current_node() is not None:
        return
    deadline = time.monotonic() + state.options.shutdown_timeout
    for op in reversed(locked(_unhindered_ops)):
        while not op.done and not waiting.sleep_until_done(op, _POLL_PERIOD):
            if time.monotonic() > deadline or not locked(_ops_can_run):
                return


def _unhindered_ops() -> list[Node]:
    found: dict[Node, None] = {}
    for node in scheduler.pending:
        on_cpu = node.kind in (KERNEL, TINY, FETCH) and node.queue.new_launcher is None
        if on_cpu and all(earlier in found for earlier in node.predecessors or ()):
            found[node] = None
    return list(found)


def _ops_can_run() -> bool:
    """Whether any thread is at work on something other than a user's function."""
    doing = [worker.current for worker in threads_of() if worker.awake]
    return any(node is None or node.kind != USER for node in doing)


def _renew() -> None:
    abandoned, workers = list(scheduler.pending), threads_of()
    # Closing an inherited loop would unregister descriptors of the parent's poller, and the
    # parent's coroutines must not run their `finally` blocks here.
    calls = [(each.task, each.function) for each in abandoned]
    never_free(workers, calls, list(scheduler.outbox), list(state.backlog))
    for node in abandoned:
        _disown(node)
    for worker in workers:
        worker.queue.clear()
        worker.dismissed, worker.awake, worker.successor = True, False, None
    if this_thread.worker is not None and (forker := current_node()) is not None:
        forker.state, forker.waiters = RUNNING, {functools.partial(_end_child, forker): None}
    elif threading.get_ident() != _FIRST_THREAD and not vars(_until_thread_ends):
        _until_thread_ends.closer = _ChildEnder()
    this_thread.worker = None
    entered_scope.set(None)
    running.set(None)
    forget_parent()
    departing.clear()
    shutdown.forget()
    # Last, so that no finalizer above could act on the parent's state.
    reset_lock(lock)
    for renew in hooks.forked:
        renew()


class _ChildEnder:
    """Dropped as the thread that forked ends. Our threads and BLAS's would keep the child alive."""

    def __del__(self) -> None:
        shutdown.close_session(cancel=False)
        if not shutdown.lasting_threads():
            _exit_now(0)


def _disown(node: Node) -> None:
    """In the child: fail a node that the parent had not finished, and spoil what it writes."""
    error = ForkError(
        f"{node.name} had not finished when this process was forked; "
        "wait for it in the parent before starting the child"
    )
    failure = node.failure or Failure(scheduler, node, error)
    for record in (*node.reads, *node.writes):
        record.writer = record.readers = None
        if record.weight is not None:
            record.weight.counted = 0
    for record in node.writes:
        if record.is_spoilable():
            record.failure = failure
    if not node.done:
        node.failure, node.done = failure, True
    node.state = RETIRED
    node.reads = node.writes = ()
    node.successors = node.nest = node.waiters = node.stop = None
    node.queue.clear()


def _end_child(forker: Node) -> NoReturn:
    """Exit a child forked by an instruction, once that ends: it has no stream to return to."""
    status = 1
    try:
        error = None if forker.failure is None else forker.failure.see()
        code = error.code if isinstance(error, SystemExit) else error
        if code is None or isinstance(code, int):
            status = code or 0
        elif isinstance(code, BaseException):
            traceback.print_exception(code)
        else:
            print(code, file=sys.stderr)
        shutdown.close_session(cancel=error is not None and not isinstance(error, SystemExit))
    finally:
        _exit_now(status)


def _exit_now(status: int) -> NoReturn:
    try:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
    finally:
        os._exit(status)
