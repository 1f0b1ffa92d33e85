"""Stream slots, the limit on threads, and what to do when the system refuses one."""

from __future__ import annotations

import gc
import itertools
import time
from collections import Counter
from typing import TYPE_CHECKING

from aioflow.runtime import origin, scheduler
from aioflow.runtime.errors import AioflowError, ThreadLimitError
from aioflow.runtime.failure import Failure
from aioflow.runtime.ledger import ledger
from aioflow.runtime.states import RUNNING

if TYPE_CHECKING:
    from aioflow.runtime.lane import Lane
    from aioflow.runtime.launcher import Launcher
    from aioflow.runtime.worker import Worker

_RECLAIM_PATIENCE = 1.0

departing: list[Worker] = []  # their slots are free, their threads not yet gone; under the lock


def launchers() -> list[Launcher]:
    return [worker.launcher for worker in list(ledger.workers.values()) if worker.launcher]


def count() -> int:
    """A device's stream has two threads: the second awaits the device."""
    return len(ledger.workers) + (len(launchers()) if ledger.drives_devices else 0)


def has_room() -> bool:
    return count() < ledger.options.max_threads


def free_slot(wanted_by: str) -> int:
    """The lowest unused slot. Called under the lock."""
    if not has_room():
        raise ThreadLimitError(
            f"stream {wanted_by!r} needs a thread, but all {ledger.options.max_threads} are taken "
            f"(max_threads); close or drop some streams, or raise the limit. Held by:\n{owners()}"
        )
    return next(slot for slot in itertools.count() if slot not in ledger.workers)


def owners() -> str:
    counts = Counter(describe(worker.lane) for worker in list(ledger.workers.values()))
    return "\n".join(f"  {times} x {owner}" for owner, times in counts.most_common())


def describe(lane: Lane) -> str:
    made = f"made at {origin.format_line(lane.origin)}" if lane.named else "of the session"
    return f"stream {lane.name!r} {made}"


def reclaim() -> bool:
    """Make room from streams that are closing, or that only a reference cycle keeps."""
    for collect in (False, True):
        if collect:
            gc.collect()
        deadline = time.monotonic() + _RECLAIM_PATIENCE
        for worker in list(ledger.workers.values()):
            if not has_room() and (worker.dismissed or worker.lane.closing):
                worker.join(deadline - time.monotonic())
        if has_room():
            return True
    return False


def remove(worker: Worker) -> None:
    """Free the slot of a thread that has ended. Called under the lock."""
    ledger.awake.discard(worker)
    if ledger.workers.get(worker.slot) is worker:
        del ledger.workers[worker.slot]
        departing[:] = [each for each in (*departing, worker) if each.is_alive()]


def give_up(worker: Worker, cause: BaseException) -> None:
    """`worker` could not start: see that no work waits for it. Called under the lock."""
    lane = worker.lane
    remove(worker)
    if worker in lane.workers:
        lane.workers.remove(worker)
    if worker in lane.idle:
        lane.idle.remove(worker)
    if any(other.blocked_on is None for other in lane.workers):
        return
    for stranded in list(ledger.pending):
        if stranded._lane is lane and stranded._state < RUNNING:
            error = ThreadLimitError(f"no thread could start for {describe(lane)}: {cause}")
            failure = Failure(stranded, cause if isinstance(cause, AioflowError) else error)
            failure.record_unseen()
            scheduler.abort(stranded, failure)
    if not lane.workers:
        lane.ready.clear()
