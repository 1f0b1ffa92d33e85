"""Checks a request and makes its reply. Whatever arrives, nothing here raises into the job."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from aioflow.monitor import protocol
from aioflow.monitor.protocol import Record
from aioflow.monitor.server import activities, instructions, memory, ranks, reset, snapshots, trace
from aioflow.monitor.server.peer import Peer, Refused


class SlowRequest(NamedTuple):
    """Needs a thread of its own, so that other clients still get answers meanwhile."""

    kind: str
    handler: Callable[[Peer], Record | None]  # returns the reply, unless it has sent that itself

    def serve(self, peer: Peer) -> None:
        if reply := _reply(partial(self.handler, peer)):
            peer.send(reply)


def handle(line: bytes) -> bytes | SlowRequest:
    try:
        request = _parse(line)
        if request["ask"] == "reset":
            cancel = _field(request, "cancel", bool)
            timeout = _field(request, "timeout", float, most=protocol.MAX_SECONDS)
            return SlowRequest("reset", partial(reset.reset, cancel, timeout))
        if request["ask"] == "trace":
            seconds = _field(request, "seconds", float, most=protocol.MAX_SECONDS)
            return SlowRequest("trace", partial(trace.record, seconds))
        topics = _field(request, "topics", list)
        if any(topic not in protocol.TOPICS for topic in topics):
            raise ValueError(f"topics must be among {', '.join(protocol.TOPICS)}")
        stacks = _field(request, "stacks", bool)
        limit = _field(request, "limit", int, most=protocol.MAX_LISTED)
    except (ValueError, RecursionError) as error:
        return refuse(f"bad request: {error}")
    return _reply(partial(_snapshot, topics, stacks, limit))


def refuse(reason: str) -> bytes:
    return protocol.encode({"error": reason})


def _parse(line: bytes) -> Record:
    if len(line) > protocol.MAX_REQUEST_BYTES:
        raise ValueError(f"longer than {protocol.MAX_REQUEST_BYTES} bytes")
    request = json.loads(line.decode("ascii"))
    if not isinstance(request, dict) or request.get("ask") not in ("snapshot", "reset", "trace"):
        raise ValueError('expected an object whose "ask" is "snapshot", "reset" or "trace"')
    if request.get("protocol") != protocol.VERSION:
        raise ValueError("it is from another version of aioflow; use the job's own")
    return request


def _field(request: Record, name: str, kind: Any, most: float | None = None) -> Any:
    value: Any = request.get(name)
    if type(value) is not kind:
        raise ValueError(f"{name} must be of type {kind.__name__}")
    if most is not None and not 0 <= value <= most:
        raise ValueError(f"{name} must be from 0 to {most:g}")
    return value


def _reply(compute: Callable[[], Record | None]) -> bytes:
    try:
        return b"" if (answer := compute()) is None else protocol.encode(answer)
    except Refused as refusal:
        return refuse(str(refusal))
    except Exception as error:
        return refuse(f"{type(error).__name__}: {error}")


def _snapshot(topics: list[str], stacks: bool, limit: int) -> Record:
    readers: dict[str, Callable[[], object]] = {
        "threads": partial(snapshots.threads, stacks=stacks),
        "streams": snapshots.streams,
        "instructions": partial(instructions.describe, limit),
        "memory": partial(memory.describe, limit),
        "ranks": ranks.describe,
    }
    found = {topic: read() for topic, read in readers.items() if topic in topics}
    if "streams" in topics:
        found["activities"] = activities.by_kind()
    return snapshots.overview() | found
