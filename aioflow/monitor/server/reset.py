"""A reset that another process asked for."""

from __future__ import annotations

from aioflow._platform import procfs
from aioflow.monitor.protocol import Record
from aioflow.monitor.server import instructions, memory
from aioflow.monitor.server.peer import Peer, Refused
from aioflow.runtime import (
    block_for_all,
    finish_reset,
    is_shutting_down,
    pending_work,
    scheduler,
    session,
    state,
)

_MAX_LISTED = 20


def reset(cancel: bool, timeout: float, peer: Peer) -> Record:
    """Wait for the work issued so far, then reset; if it does not end in time, say what is left."""
    _check(peer)
    before = _usage()
    if not block_for_all(pending_work(cancel=cancel), timeout):
        return {"before": before, "after": None, "held_by": instructions.describe(_MAX_LISTED)}
    _check(peer)
    finish_reset()
    return {"before": before, "after": _usage(), "held_by": [], "resets": state.resets}


def _check(peer: Peer) -> None:
    if is_shutting_down():
        raise Refused("the process is exiting")
    # The user may have pressed Ctrl-C, or given up while this process was stopped.
    if not peer.is_connected():
        raise Refused("the caller has gone")


def _usage() -> Record:
    devices = memory.devices()
    return {
        "pending": len(scheduler.pending),
        "threads": session().stats().threads,
        "resident": procfs.memory("self")["resident"],
        "live": sum(device["live"] or 0 for device in devices),
        "cached": sum(device["cached"] or 0 for device in devices),
    }
