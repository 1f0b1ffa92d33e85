"""From a request's bytes to the reply's. Whatever arrives, nothing here raises into the job."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from aioflow.monitor import protocol
from aioflow.monitor.protocol import Record
from aioflow.monitor.server import activities, instructions, reset, snapshots

# To be run on a thread of its own, with a function that says whether the caller is still there.
SlowAnswer = Callable[[Callable[[], bool]], bytes]


def answer(line: bytes) -> bytes | SlowAnswer:
    try:
        request = _parse(line)
        if request["ask"] == "reset":
            cancel = _field(request, "cancel", bool)
            timeout = _field(request, "timeout", float, most=protocol.LONGEST_RESET)
            return partial(_reply, reset.reset, cancel, timeout)
        topics = _field(request, "topics", list)
        if any(topic not in protocol.TOPICS for topic in topics):
            raise ValueError(f"topics must be among {', '.join(protocol.TOPICS)}")
        stacks = _field(request, "stacks", bool)
        limit = _field(request, "limit", int, most=protocol.MOST_LISTED)
    except (ValueError, RecursionError) as error:
        return refuse(f"bad request: {error}")
    return _reply(_snapshot, topics, stacks, limit)


def refuse(reason: str) -> bytes:
    return protocol.encode({"protocol": protocol.VERSION, "error": reason})


def _parse(line: bytes) -> Record:
    if len(line) > protocol.LONGEST_REQUEST:
        raise ValueError(f"longer than {protocol.LONGEST_REQUEST} bytes")
    request = json.loads(line.decode("ascii"))
    if not isinstance(request, dict) or request.get("ask") not in ("snapshot", "reset"):
        raise ValueError('expected an object whose "ask" is "snapshot" or "reset"')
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


def _reply(compute: Callable[..., Record], *arguments: object) -> bytes:
    try:
        return protocol.encode({"protocol": protocol.VERSION, **compute(*arguments)})
    except reset.Refused as refusal:
        return refuse(str(refusal))
    except Exception as error:
        return refuse(f"{type(error).__name__}: {error}")


def _snapshot(topics: list[str], stacks: bool, limit: int) -> Record:
    takers: dict[str, Callable[[], object]] = {
        "threads": partial(snapshots.threads, stacks=stacks),
        "streams": snapshots.streams,
        "instructions": partial(instructions.instructions, limit),
        "memory": partial(snapshots.memory, limit),
    }
    found = {topic: takers[topic]() for topic in takers if topic in topics}
    if "streams" in topics:
        found["activities"] = activities.by_kind()
    return snapshots.overview() | found
