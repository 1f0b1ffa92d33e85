"""A reset that another process asked for."""

from __future__ import annotations

from collections.abc import Callable

from aioflow._platform import procfs
from aioflow.monitor.protocol import Record
from aioflow.monitor.server import instructions, snapshots
from aioflow.runtime import (
    block_for_all,
    finish_reset,
    is_shutting_down,
    pending_work,
    scheduler,
    session,
    state,
)

_MOST_NAMED = 20


class Refused(Exception):
    """Nothing was reset, for the reason given."""


def reset(cancel: bool, timeout: float, still_wanted: Callable[[], bool]) -> Record:
    """Wait for the work issued so far, then reset; if it does not end in time, say what is left."""
    _check(still_wanted)
    before = _footprint()
    if not block_for_all(pending_work(cancel=cancel), timeout):
        return {"before": before, "after": None, "held_by": instructions.instructions(_MOST_NAMED)}
    _check(still_wanted)
    finish_reset()
    return {"before": before, "after": _footprint(), "held_by": [], "resets": state.resets}


def _check(still_wanted: Callable[[], bool]) -> None:
    if is_shutting_down():
        raise Refused("the process is exiting")
    # The request may have lain unread while the process was stopped, or have met a Ctrl-C.
    if not still_wanted():
        raise Refused("the caller has gone")


def _footprint() -> Record:
    devices = snapshots.memory(0)["devices"]
    return {
        "pending": len(scheduler.pending),
        "threads": session().stats().threads,
        "resident": procfs.memory("self")["resident"],
        "live": sum(device["live"] or 0 for device in devices),
        "cached": sum(device["cached"] or 0 for device in devices),
    }
