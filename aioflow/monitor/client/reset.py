"""`aioflow session reset`: choose the sessions, and reset them all at once."""

from aioflow.monitor.client import reports, rpc
from aioflow.monitor.protocol import Record

_FREEING_PATIENCE = 10.0  # after the work has drained, for threads to end and memory to go back


class SeveralSessions(LookupError):
    def __init__(self, headings: list[Record]) -> None:
        listed = ", ".join(f"{each['pid']} ({each['name']})" for each in headings)
        super().__init__(f"{len(headings)} sessions are running; give --pid or --all: {listed}")


def reset_sessions(pid: int | None, *, every: bool, cancel: bool, timeout: float) -> Record:
    """The report of `--json`. Raises `NoSuchSession` or `SeveralSessions` before any change."""
    pids = [each for each in rpc.listed_pids() if pid in (None, each)]
    # Asked first, so that nobody waits the whole timeout for a session that cannot hear.
    greetings = rpc.ask(pids, rpc.snapshot_request())
    headings = [reports.heading(each, greetings[each]) for each in sorted(greetings)]
    if pid is not None and not headings:
        raise rpc.NoSuchSession(pid)
    if len(headings) > 1 and not every:
        raise SeveralSessions(headings)
    replies = rpc.ask(
        [each for each, greeting in greetings.items() if greeting.answer],
        {"ask": "reset", "cancel": cancel, "timeout": float(timeout)},
        timeout + _FREEING_PATIENCE,
    )
    late = f"its work did not {'end' if cancel else 'drain'} within {timeout:g} s"
    return {"sessions": [_outcome(each, replies.get(each["pid"]), late) for each in headings]}


def _outcome(heading: Record, reply: rpc.Reply | None, late: str) -> Record:
    answer = (reply and reply.answer) or {}
    if reply is None:
        problem = heading["problem"] or "the process ended"
    else:
        problem = reply.problem or (None if answer["after"] else late)
    return heading | {
        "resets": answer.get("resets", heading["resets"]),
        "problem": problem,
        "reset": problem is None,
        "before": answer.get("before"),
        "after": answer.get("after"),
        "held_by": answer.get("held_by", []),
    }
