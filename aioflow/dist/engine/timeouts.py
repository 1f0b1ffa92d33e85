"""The engine's periodic check, which fails calls that are overdue or can never complete."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from aioflow.dist import errors
from aioflow.dist.call import Call
from aioflow.dist.engine import membership
from aioflow.runtime import CollectiveError, get_options, is_exiting_badly, new_failure

if TYPE_CHECKING:
    from aioflow.dist.engine.progress import ProgressEngine


class _Wait(NamedTuple):
    call: Call
    awaited: Sequence[int]  # the ranks whose headers have not come
    timed: bool = True  # a call behind another on its channel cannot time out yet


def fail_stuck_calls(engine: ProgressEngine, now: float) -> None:
    engine.detect_dead_ranks()
    if is_exiting_badly():
        engine.leave(membership.FAILED)
        for call in [*engine.active, *engine.in_flight]:
            engine.end(call, call.failure or new_failure(call.instruction, None))
        engine.unsent.clear()
        return
    exit_deadlock = engine.exit_deadlock.check(engine, now)
    for call, awaited, timed in _waits(engine):
        timeout = call.timeout or get_options().collective_timeout
        late = timed and (exit_deadlock or now - call.since > timeout)
        if late and engine.membership.error_for(call, awaited) is None:
            _give_up(engine, call, awaited, exit_deadlock=exit_deadlock)
        if (error := engine.membership.error_for(call, awaited)) is not None:
            engine.end(call, call.failure or error)
    engine.nccl.launch_due()


def _waits(engine: ProgressEngine) -> list[_Wait]:
    if engine.connection is None:
        return [_Wait(call, call.group._peers) for call in engine.active]
    waits = []
    for channel in engine.channels.values():
        for index, (call, missing) in enumerate(channel.unmatched()):
            first = call.steps is None and not index
            if first and (error := errors.peer_error(call, channel.arrived_for(call))):
                engine.fail(call, error)
            waits.append(_Wait(call, missing, timed=not index))
    waits += [_Wait(call, _senders(engine, call)) for call in engine.messages.mailbox.waiting()]
    for call in engine.in_flight:
        waits.append(_Wait(call, call.group._peers if call.name == "send" else ()))
    return waits


def _senders(engine: ProgressEngine, receiver: Call) -> Sequence[int]:
    """A `recv` from any rank goes on waiting while one of them is left."""
    peers = receiver.group._peers
    return [rank for rank in peers if rank not in engine.membership.departed] or peers


def _give_up(
    engine: ProgressEngine, call: Call, awaited: Sequence[int], *, exit_deadlock: bool
) -> None:
    ranks = tuple(awaited or call.group._peers or call.group.ranks)
    reason = errors.timeout_reason(call, ranks, "arrive" if awaited else "carry on")
    if exit_deadlock:
        absent = errors.format_ranks(ranks)
        reason = f"every rank's program has ended, and {absent} never met {call.title}"
    elif engine.connection is None and len(ranks) > 1:  # who has yet to connect is not known
        reason = f"one or more of {reason}"
    if call.name == "recv" and call.steps is None:  # later calls still match, so the group works
        engine.end(call, CollectiveError(reason, ranks))
        return
    if engine.connection is None:
        engine.membership.unreachable = reason, ranks
    engine.break_group(call, reason, ranks)
