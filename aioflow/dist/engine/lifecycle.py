"""The process's one transport: how it shows in `aioflow inspect`, and how it ends."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from aioflow.dist import errors, groups
from aioflow.dist.engine import membership
from aioflow.dist.engine.progress import Transport
from aioflow.dist.ordering.issue_order import TRANSPORT_ORDER
from aioflow.dist.transports import mpi
from aioflow.runtime import get_options, hooks, is_exiting_badly, locate

# After a bad end: time for the others to report what it did to them, before a launcher ends them.
_GRACE = 1.0
_LONGEST_SLEEP = 0.02

transport = Transport()
_inherited: list[Transport] = []


def _close() -> None:
    """MPI ends only together, so tell the others, and sleep until all have said the same."""
    attempt, failed = mpi.attempt(), is_exiting_badly()
    if attempt is None:
        return
    try:
        link = attempt.result(_GRACE if failed else get_options().collective_timeout)
    except (Exception, KeyboardInterrupt):
        return
    if link.is_finalised() or not transport.mutex.acquire(timeout=_GRACE):
        return
    together = False
    try:
        transport.link = link
        with contextlib.suppress(KeyboardInterrupt, RuntimeError):  # MPI's errors are the second
            transport.leave(membership.FAILED if failed else membership.EXITED)
            together = _await_the_others()
        transport.gpu.close(orderly=together)
        link.finalise() if together else link.abandon()
    finally:
        transport.link = None
        transport.mutex.release()


def _await_the_others() -> bool:
    """Whether every rank has ended in an orderly way."""
    began = calm_at = time.monotonic()
    while True:
        sent, gone, now = transport.listen(), transport.roster.gone, time.monotonic()
        orderly = transport.left == membership.EXITED and all(
            each.orderly for each in gone.values()
        )
        if len(gone) == groups.world_size() - 1 and (sent or not orderly):
            return orderly
        if orderly:
            calm_at = now
        elif now - calm_at > _GRACE:
            return False
        time.sleep(min((now - began) / 8, _LONGEST_SLEEP))


def _place_in_order() -> list[dict[str, Any]]:
    if mpi.attempt() is None:
        return []
    unannounced = list(transport.orders.waiting.get(TRANSPORT_ORDER, ()))
    waits = [(call, "its data") for call in list(transport.moving)]
    for channel in list(transport.channels.values()):
        waits += [(call, errors.named(missing)) for call, missing in channel.unmet() if missing]
    receivers = transport.messages.mailbox.waiting()
    waits += [(call, errors.named(call.group.ranks[:1])) for call in receivers]
    waits += [(call, "MPI to start" if call.ready else "its input") for call in unannounced[:1]]
    call, awaited = min(waits, key=lambda wait: bool(wait[0].order), default=(None, None))
    instruction = call and call.instruction
    return [
        {
            "name": f"rank {groups.rank()} of {groups.world_size()}",
            "issued": transport.announced + len(unannounced),
            "launched": transport.announced,
            "completed": transport.completed,
            "next": call and call.title,
            "waiting_for": awaited,
            "issued_at": locate(instruction.callsite) if instruction else None,
        }
    ]


def _renew() -> None:
    global transport
    _inherited.append(transport)  # its requests are the parent's
    transport = Transport()


hooks.close_communicators.append(_close)
hooks.forked.append(_renew)
hooks.activities["collectives"] = _place_in_order
