"""The process's one progress engine: its exit, its fork, and its row in `aioflow inspect`."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from aioflow.dist import errors, groups
from aioflow.dist.engine import membership
from aioflow.dist.engine.progress import ProgressEngine
from aioflow.dist.transports import connecting
from aioflow.dist.transports.interface import POINT_TO_POINT
from aioflow.runtime import get_options, hooks, is_exiting_badly, locate

# Seconds that a failing rank waits, so that the others can report the error before the launcher
# kills them.
_GRACE = 1.0
_MAX_SLEEP = 0.02

engine = ProgressEngine()
_inherited: list[ProgressEngine] = []


def lost_ranks() -> dict[int, str]:
    """The ranks known to have failed or died, each with how it ended."""
    departed = engine.membership.departed.copy()
    return {rank: departure.how for rank, departure in departed.items() if not departure.orderly}


def _close() -> None:
    """MPI_Finalize spins until every rank calls it, so first sleep until all are exiting."""
    attempt, failed = connecting.attempt(), is_exiting_badly()
    if attempt is None:
        return
    try:
        connection = attempt.result(_GRACE if failed else get_options().collective_timeout)
    except (Exception, KeyboardInterrupt):
        return
    if connection.is_finalized() or not engine.mutex.acquire(timeout=_GRACE):
        return
    orderly = False
    try:
        engine.connection = connection
        with contextlib.suppress(KeyboardInterrupt, RuntimeError):  # MPI raises RuntimeError
            engine.leave(membership.FAILED if failed else membership.EXITED)
            orderly = _wait_for_other_ranks()
        engine.nccl.close(orderly=orderly)
        connection.finalize() if orderly else connection.abandon()
    finally:
        engine.connection = None
        engine.mutex.release()


def _wait_for_other_ranks() -> bool:
    """Whether every rank has ended in an orderly way."""
    began = orderly_at = time.monotonic()
    while True:
        sent, departed, now = engine.poll_for_exit(), engine.membership.departed, time.monotonic()
        orderly = engine.departure == membership.EXITED and all(
            each.orderly for each in departed.values()
        )
        if len(departed) == groups.world_size() - 1 and (sent or not orderly):
            return orderly
        if orderly:
            orderly_at = now
        elif now - orderly_at > _GRACE:
            return False
        time.sleep(min((now - began) / 8, _MAX_SLEEP))


def _describe() -> list[dict[str, Any]]:
    if connecting.attempt() is None:
        return []
    queued = [call for calls in list(engine.issue_order.waiting.values()) for call in list(calls)]
    unannounced = [call for call in queued if call.route.traffic != POINT_TO_POINT]
    waits = [(call, "its data") for call in list(engine.in_flight)]
    for channel in list(engine.channels.values()):
        waits += [
            (call, errors.format_ranks(missing)) for call, missing in channel.unmatched() if missing
        ]
    receivers = engine.messages.mailbox.waiting()
    waits += [
        (call, errors.format_ranks(call.group._peers or call.group.ranks)) for call in receivers
    ]
    waits += [(call, "the ranks to connect" if call.ready else "its input") for call in unannounced]
    call, awaited = min(waits, key=lambda wait: bool(wait[0].route.order), default=(None, None))
    instruction = call and call.instruction
    return [
        {
            "name": f"rank {groups.rank()} of {groups.world_size()}",
            "issued": engine.announced + len(unannounced),
            "launched": engine.announced,
            "completed": engine.completed,
            "next": call and call.title,
            "waiting_for": awaited,
            "issued_at": locate(instruction.callsite) if instruction else None,
        }
    ]


def _after_fork() -> None:
    global engine
    _inherited.append(engine)  # never freed: its requests are the parent's
    engine = ProgressEngine()


hooks.close_communicators.append(_close)
hooks.forked.append(_after_fork)
hooks.activities["collectives"] = _describe
