"""The one session of this process: its options, its counts, draining and reset."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

from aioflow._platform import HelperThread
from aioflow._platform.pickling import keep_former_module
from aioflow.runtime import waiting
from aioflow.runtime.context import current_node
from aioflow.runtime.core.failure import raise_first
from aioflow.runtime.core.node import unretired
from aioflow.runtime.errors import DeadlockError
from aioflow.runtime.execution import background
from aioflow.runtime.execution.worker import ThreadWorker, departing, threads_of
from aioflow.runtime.lifecycle.hooks import hooks
from aioflow.runtime.options import Options, checked
from aioflow.runtime.scope import cancel_unshielded, unclaimed_failures
from aioflow.runtime.session_state import change, get_options, locked, scheduler, set_options, state

_JOIN_TIMEOUT = 2.0


@dataclasses.dataclass(frozen=True, slots=True)
class Stats:
    """The session's counts at one moment."""

    threads: int
    """Threads that aioflow has started and that have not ended."""
    streams: int
    """Stream slots in use. A stream takes one when its thread starts."""
    pending: int
    """Instructions that are waiting or running."""
    pending_bytes: int
    """Memory that only pending instructions keep alive."""
    issued: int
    """Instructions queued so far; ops that ran in the caller are not counted."""
    resets: int


class Session:
    """Returned by `af.session()`. It closes by itself at exit, and a child process gets a new one.

    - Work issued once exit has begun has no issuing line. After an uncaught exception or Ctrl-C it
      gets a `shutdown_timeout` of its own.
    - Python 3.12.1 refuses new threads during exit. Streams still start, but `asyncio.to_thread`
      can fail.
    - Signal handlers wait for the microseconds that a change to the queue takes. So that Ctrl-C is
      not lost in a finalizer, importing aioflow wraps `sys.unraisablehook`.
    - A finalizer may issue work. If it interrupted aioflow itself and then waits, it gets
      `af.DeadlockError`.
    - A child that an instruction forks exits when that instruction ends, and must not `await` on
      the parent's loop. Locks that instructions held stay held in it.
    - Leaving `with multiprocessing.Pool()` kills its workers with their pending work.
    """

    @property
    def options(self) -> Options:
        """The options in force."""
        return get_options()

    def stats(self) -> Stats:
        """Its counts at this moment."""
        # Once the session has closed, a frozen daemon thread may hold the lock for good.
        return _stats() if state.closed else locked(_stats)

    def reset(self, cancel: bool = False) -> None:
        """Finish or cancel pending work, then free threads, stream slots and cached memory.

        Tensors keep their values, live streams start again on next use, and unseen failures stay
        for the next drain. Other threads may go on issuing; a stream in use keeps its thread.
        It waits for running functions without a limit, and cancels tasks left on streams' loops.
        """
        waiting.block_for_all(pending_work(cancel=cancel))
        finish_reset()

    async def areset(self, cancel: bool = False) -> None:
        """`reset`, without blocking the loop. Cancelling it leaves the session usable."""
        await waiting.wait_for_all(pending_work(cancel=cancel))
        background.pause()
        await background.wait_for_ends()
        deadline = time.monotonic() + _JOIN_TIMEOUT
        for worker in dismiss_unused_threads():
            while not worker.join(0) and time.monotonic() < deadline:
                await asyncio.sleep(0.001)
        if scheduler.pool.drives_devices:  # freeing a device's memory can wait for the device
            releasing = HelperThread(release_memory, "aioflow-release")
            await asyncio.wait([asyncio.wrap_future(releasing.outcome)])
            releasing.result()
        else:
            release_memory()
        state.resets += 1

    def __repr__(self) -> str:
        return f"<Session {self.stats()}>"


_session = Session()


def session() -> Session:
    """The session, started on first use."""
    get_options()
    return _session


def configure(**values: Any) -> None:
    """Set options, which then override their `AIOFLOW_*` variables. See docs/options.md."""
    set_options(state.configured | checked(values))


def synchronize() -> None:
    """Block until all work issued so far is done, and raise failures that nobody has seen."""
    waiting.block_for_all(waiting.issued_so_far())
    _raise_unseen()


async def drain() -> None:
    """`synchronize`, without blocking the loop. Cancelling it cancels no work."""
    await waiting.wait_for_all(waiting.issued_so_far())
    _raise_unseen()


@contextlib.contextmanager
def options_restored() -> Iterator[None]:
    """Undo each `configure` of the block."""
    configured = state.configured
    try:
        yield
    finally:
        set_options(configured)


def leave_failures_to_runner(through: int) -> None:
    """Drains no longer raise failures of work up to this number: a test runner reports those."""
    state.answered_for = through


def pending_work(*, cancel: bool) -> waiting.Batch:
    unfinished = waiting.issued_so_far()
    if cancel:
        if (caller := unretired(current_node())) is not None:
            raise DeadlockError(f"{caller.name} cannot reset the session that it is running in")
        doomed = unfinished()
        background.pause()  # first, so that it does not report its cancelled work as a failure
        change(cancel_unshielded, doomed)
        for hook in hooks.cancelled:
            hook()
    return unfinished


def finish_reset() -> None:
    """Free all that no pending work is using."""
    background.pause()
    background.block_for_ends()
    join(dismiss_unused_threads(), _JOIN_TIMEOUT)
    release_memory()
    state.resets += 1


def dismiss_unused_threads() -> list[ThreadWorker]:
    """Tell the threads of streams with no pending work to end; returns all that are ending."""

    def dismiss() -> None:
        for worker in threads_of():
            scheduler.pool.dismiss_if_unused(worker.queue)

    change(dismiss)
    workers = locked(lambda: [*threads_of(), *departing])
    return [worker for worker in workers if worker.dismissed]


def join(workers: list[ThreadWorker], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    for worker in workers:
        worker.join(deadline - time.monotonic())


def release_memory() -> None:
    for release in hooks.release_memory:
        release()


def _stats() -> Stats:
    workers = threads_of()
    return Stats(
        threads=scheduler.pool.thread_count(),
        streams=sum(not worker.dismissed for worker in workers),
        pending=sum(not each.done for each in list(scheduler.pending)),
        pending_bytes=scheduler.held_bytes,
        issued=scheduler.issued,
        resets=state.resets,
    )


def _raise_unseen() -> None:
    if failures := unclaimed_failures():
        raise_first(failures)


keep_former_module("aioflow.runtime.session", Stats)
