"""The transport's regular look for calls that would never end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from aioflow.dist import errors
from aioflow.dist.call import Call
from aioflow.dist.engine import membership
from aioflow.runtime import CollectiveError, get_options, is_exiting_badly, new_failure

if TYPE_CHECKING:
    from aioflow.dist.engine.progress import Transport


class _Wait(NamedTuple):
    call: Call
    awaited: Sequence[int]  # the ranks that it has not heard from
    timed: bool = True  # a call behind another on its channel is not late yet


def end_the_doomed(transport: Transport, now: float) -> None:
    transport.note_deaths()
    if is_exiting_badly():
        transport.leave(membership.FAILED)
        for call in [*transport.live, *transport.moving]:
            transport.end(call, call.failure or new_failure(call.instruction, None))
        transport.unsent.clear()
        return
    stalemate = transport.stalemate.is_reached(transport, now)
    for call, awaited, timed in _waits(transport):
        late = timed and (stalemate or now - call.since > get_options().collective_timeout)
        if late and transport.roster.doom(call, awaited) is None:
            _give_up(transport, call, awaited, stalemate=stalemate)
        if (error := transport.roster.doom(call, awaited)) is not None:
            transport.end(call, call.failure or error)
    transport.gpu.launch_due()


def _waits(transport: Transport) -> list[_Wait]:
    if transport.link is None:
        return [_Wait(call, call.group._peers) for call in transport.live]
    waits = []
    for channel in transport.channels.values():
        for index, (call, missing) in enumerate(channel.unmet()):
            first = call.steps is None and not index
            if first and (error := errors.trouble(call, channel.arrived_for(call))):
                transport.fail(call, error)
            waits.append(_Wait(call, missing, timed=not index))
    waits += [_Wait(call, call.group._peers) for call in transport.messages.mailbox.waiting()]
    for call in transport.moving:
        waits.append(_Wait(call, call.group._peers if call.name == "send" else ()))
    return waits


def _give_up(transport: Transport, call: Call, awaited: Sequence[int], *, stalemate: bool) -> None:
    ranks = tuple(awaited or call.group._peers or call.group.ranks)
    reason = errors.overdue(call, ranks, "arrive" if awaited else "carry on")
    if stalemate:
        reason = f"every rank's program has ended, and {errors.named(ranks)} never met {call.title}"
    elif transport.link is None and len(ranks) > 1:  # MPI cannot say who has yet to start it
        reason = f"one or more of {reason}"
    if call.name == "recv" and call.steps is None:  # nothing is out of step
        transport.end(call, CollectiveError(reason, ranks))
        return
    if transport.link is None:
        transport.roster.unreachable = reason, ranks
    transport.break_group(call, reason, ranks)
