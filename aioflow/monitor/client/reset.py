"""`aioflow session reset`: choose the sessions, and reset them all at once."""

from aioflow.monitor.client import reports, rpc
from aioflow.monitor.protocol import Record

_RELEASE_TIMEOUT = 10.0  # after the work has drained, for threads to end and memory to be freed


def reset_sessions(pid: int | None, *, every: bool, cancel: bool, timeout: float) -> Record:
    """The report of `--json`. Raises `NoSuchSession` or `SeveralSessions` before any change."""
    # Ping first, so as not to wait the whole timeout for an unresponsive session.
    pings = rpc.ask(rpc.listed_pids(pid), rpc.snapshot_request())
    summaries = [reports.summary(each, pings[each]) for each in sorted(pings)]
    if pid is not None and not summaries:
        raise rpc.NoSuchSession(pid)
    if len(summaries) > 1 and not every:
        names = {each["pid"]: each["name"] for each in summaries}
        raise rpc.SeveralSessions(names, "--pid or --all")
    replies = rpc.ask(
        [each for each, ping in pings.items() if ping.answer],
        {"ask": "reset", "cancel": cancel, "timeout": float(timeout)},
        timeout + _RELEASE_TIMEOUT,
    )
    late = f"its work did not {'end' if cancel else 'drain'} within {timeout:g} s"
    return {"sessions": [_outcome(each, replies.get(each["pid"]), late) for each in summaries]}


def _outcome(summary: Record, reply: rpc.Reply | None, late: str) -> Record:
    answer = (reply and reply.answer) or {}
    if reply is None:
        problem = summary["problem"] or "the process ended"
    else:
        problem = reply.problem or (None if answer["after"] else late)
    return summary | {
        "resets": answer.get("resets", summary["resets"]),
        "problem": problem,
        "reset": problem is None,
        "before": answer.get("before"),
        "after": answer.get("after"),
        "held_by": answer.get("held_by", []),
    }
