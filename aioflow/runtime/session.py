"""The one session of this process: its options, its counts, draining and reset."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from typing import Any

from aioflow.runtime import nesting, options, scope, spawning, speculation, threads, waiting
from aioflow.runtime.context import enclosing_instruction
from aioflow.runtime.errors import DeadlockError
from aioflow.runtime.failure import raise_all
from aioflow.runtime.ledger import change, hooks, ledger, locked
from aioflow.runtime.worker import Worker

_JOIN_PATIENCE = 2.0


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
    """Instructions queued so far; tiny ops that ran in the caller are not counted."""
    resets: int


class Session:
    """Returned by `af.session()`."""

    @property
    def options(self) -> options.Options:
        ledger.start()
        return ledger.options

    def stats(self) -> Stats:
        # Once the session has closed, a frozen daemon thread may hold the lock for good.
        return _stats() if ledger.closed else locked(_stats)

    def reset(self, cancel: bool = False) -> None:
        """Finish or cancel pending work, then free threads, stream slots and cached memory.

        Tensors keep their values, live streams start again on next use, and unseen failures stay
        for the next drain. Other threads may go on issuing; a stream in use keeps its thread.
        """
        waiting.block_for_all(pending_work(cancel=cancel))
        finish_reset()

    async def areset(self, cancel: bool = False) -> None:
        """`reset`, without blocking the loop. Cancelling it leaves the session usable."""
        await waiting.wait_for_all(pending_work(cancel=cancel))
        speculation.pause()
        await speculation.wait_for_ends()
        deadline = time.monotonic() + _JOIN_PATIENCE
        for worker in dismiss_unused_threads():
            while not worker.join(0) and time.monotonic() < deadline:
                await asyncio.sleep(0.001)
        if ledger.drives_devices:  # freeing a device's memory can wait for the device
            releasing = spawning.Aside(release_memory, "aioflow-release")
            await asyncio.wait([asyncio.wrap_future(releasing.outcome)])
            releasing.result()
        else:
            release_memory()
        ledger.resets += 1

    def __repr__(self) -> str:
        return f"<Session {self.stats()}>"


_session = Session()


def session() -> Session:
    """The session, started on first use."""
    ledger.start()
    return _session


def configure(**values: Any) -> None:
    """Set options, which then override their `AIOFLOW_*` variables. See docs/options.md."""
    ledger.configure(options.checked(values))


def synchronize() -> None:
    """Block until all work issued so far is done, and raise failures that nobody has seen."""
    waiting.block_for_all(waiting.issued_so_far())
    _raise_unseen()


async def drain() -> None:
    """`synchronize`, without blocking the loop. Cancelling it cancels no work."""
    await waiting.wait_for_all(waiting.issued_so_far())
    _raise_unseen()


def pending_work(*, cancel: bool) -> waiting.Batch:
    unfinished = waiting.issued_so_far()
    if cancel:
        if (caller := nesting.unretired(enclosing_instruction())) is not None:
            raise DeadlockError(f"{caller.name} cannot reset the session that it is running in")
        doomed = unfinished()
        speculation.pause()  # first, so that it takes the loss of what it issued for no failure
        change(scope.cancel_unshielded, doomed)
    return unfinished


def finish_reset() -> None:
    """Free all that no pending work is using."""
    speculation.pause()
    speculation.block_for_ends()
    join(dismiss_unused_threads(), _JOIN_PATIENCE)
    release_memory()
    ledger.resets += 1


def dismiss_unused_threads() -> list[Worker]:
    """Tell the threads of streams with no pending work to end; returns all that are ending."""

    def dismiss() -> None:
        for worker in list(ledger.workers.values()):
            worker.lane.dismiss_if_unused()

    change(dismiss)
    workers = locked(lambda: [*ledger.workers.values(), *threads.departing])
    return [worker for worker in workers if worker.dismissed]


def join(workers: list[Worker], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    for worker in workers:
        worker.join(deadline - time.monotonic())


def release_memory() -> None:
    for release in hooks.release_memory:
        release()


def _stats() -> Stats:
    workers = list(ledger.workers.values())
    return Stats(
        threads=threads.count(),
        streams=sum(not worker.dismissed for worker in workers),
        pending=sum(not each._done for each in list(ledger.pending)),
        pending_bytes=ledger.held_bytes,
        issued=ledger.issued,
        resets=ledger.resets,
    )


def _raise_unseen() -> None:
    if failures := scope.unclaimed_failures():
        raise_all(failures)
