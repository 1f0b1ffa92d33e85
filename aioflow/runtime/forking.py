"""A forked child gets a fresh session: the parent's threads do not exist there."""

from __future__ import annotations

import ctypes
import os

from aioflow.runtime import shutdown
from aioflow.runtime.context import entered_scope, running, this_thread
from aioflow.runtime.errors import ForkError
from aioflow.runtime.failure import Failure
from aioflow.runtime.ledger import effects, hooks, ledger, lock
from aioflow.runtime.states import RETIRED


def install() -> None:
    # Forking under the lock gives the child a ledger that nobody was half-way through changing.
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=_renew)


def _renew() -> None:
    lock._at_fork_reinit()  # type: ignore[attr-defined]
    abandoned = [*ledger.pending, *ledger.deferred]
    workers = list(ledger.workers.values())
    # Never freed: closing an inherited loop would unregister descriptors of the parent's poller,
    # and the parent's coroutines must not run their `finally` blocks here.
    kept = [workers, list(effects), [(each._task, each._function) for each in abandoned]]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
    effects.clear()
    for instruction in abandoned:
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
        instruction._lane.clear()
    for worker in workers:
        worker.lane.clear()
    this_thread.worker = None
    entered_scope.set(None)
    running.set(None)
    ledger.clear()
    ledger.started = False  # the child's affinity and environment may differ
    shutdown.forget()
    for renew in hooks.forked:
        renew()
