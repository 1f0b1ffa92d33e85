"""Recorded spans in Chrome's trace event format, which Perfetto reads too.

There may be a million events, so whatever they share is formatted once and the rest in bulk.
"""

from __future__ import annotations

import heapq
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aioflow.monitor import identity
from aioflow.monitor.protocol import TRACE_END
from aioflow.monitor.trace.columns import Column, Integers, beside, digits, lines
from aioflow.monitor.trace.recorder import COROUTINE_ROW, DEVICE_ROW, Kind, Recording
from aioflow.runtime import RunQueue, hooks, locate

_BATCH = 8192
_GAP = 2  # nanoseconds between spans, so that an arrow's end lies in only one


def write(recording: Recording, out: Callable[[bytes], object]) -> None:
    """Pass the file's bytes to `out`, in pieces. Each event has a line of its own."""
    process = _metadata("process_name", 0, name=identity.name())
    facts: dict[str, Any] = {"rank": identity.rank(), "truncated": recording.truncated}
    stages, age = hooks.activities.get("pipelines", list)(), time.monotonic() - recording.began
    if stages := [each for each in stages if (each["ended_seconds"] or 0) <= age]:
        facts["pipelines"] = stages
    other = json.dumps(facts)
    out(f'{{"displayTimeUnit":"ms","otherData":{other},"traceEvents":[\n{process}'.encode())
    try:
        for batch in events(recording):
            out(batch)
    finally:  # after Ctrl-C here, what was written is still a valid trace
        out(TRACE_END)


def events(recording: Recording) -> Iterator[bytes]:
    """Batches of whole events, each with a leading comma."""
    spans = recording.spans
    if not spans.size:
        return
    number = np.ascontiguousarray(spans["number"])
    begin, end = (_nanoseconds(spans[field], recording.began) for field in ("begin", "end"))
    used, kind = np.unique(spans["kind"], return_inverse=True)
    kinds = [recording.kinds[each] for each in used.tolist()]
    row = spans["row"].copy()
    source, target = _arrows(recording.arrows, number, np.flatnonzero(row != DEVICE_ROW))
    # A thread may read its clock just before the dependency ends, so no span starts before that.
    np.maximum.at(begin, target, np.minimum(end[source], end[target]))
    queue = np.array([each.queue.number for each in kinds], np.int64)[kind]
    _stack_coroutines(queue, row, begin, end)
    track, track_names = _tracks(kinds, kind, queue, row)
    yield "".join(track_names).encode()

    def place(indices: Integers) -> Column:
        process = f',"pid":{os.getpid()},"tid":'
        return beside(process, digits(track[indices]), ',"ts":', digits(begin[indices], 3))

    on_device = (row == DEVICE_ROW).astype(np.int64)
    categories = ("instruction", "gpu") if on_device.any() else ("instruction",)
    heads = np.array([[_head(each, name) for name in categories] for each in kinds], object)
    length = np.maximum(end - begin - _GAP, 1)
    for batch in _batches(np.arange(len(spans))):
        tails = beside(
            digits(number[batch]), "}", place(batch), ',"dur":', digits(length[batch], 3), "}"
        )
        parts = [b""] * (2 * len(batch))
        parts[::2], parts[1::2] = heads[kind[batch], on_device[batch]].tolist(), lines(tails)
        yield b"".join(parts)
    for batch in _batches(np.arange(len(source))):
        flow = beside('"cat":"dependency","name":"needs","id":', digits(batch + 1))
        start = beside(',\n{"ph":"s",', flow, place(source[batch]), "}")
        yield beside(start, ',\n{"ph":"f","bp":"e",', flow, place(target[batch]), "}").tobytes()


def _batches(indices: Integers) -> Iterator[Integers]:
    return (indices[first : first + _BATCH] for first in range(0, len(indices), _BATCH))


def _head(kind: Kind, category: str) -> bytes:
    """The text of a span's event, up to the value of its id."""
    line = json.dumps(kind.code and locate([kind.code, kind.offset]))
    size = f'"batch_size":{kind.batch_size},' if kind.batch_size else ""
    return (
        f',\n{{"ph":"X","cat":"{category}","name":{json.dumps(kind.name)},'
        f'"args":{{"issued_at":{line},"status":"{kind.status}",{size}"id":'
    ).encode()


def _arrows(pairs: Integers, number: Integers, among: Integers) -> tuple[Integers, Integers]:
    """The distinct `pairs` whose instructions both have spans, as indices into the spans."""
    if not among.size:
        return among, among
    by_number = among[np.argsort(number[among], kind="stable")]
    found = by_number[np.minimum(np.searchsorted(number[by_number], pairs), len(by_number) - 1)]
    # Drop backward pairs: a nested writer ends before its issuer, yet is no dependency of it.
    found = found[(number[found] == pairs).all(axis=1) & (pairs[:, 0] < pairs[:, 1])]
    packed = np.sort(found[:, 0] * len(number) + found[:, 1], kind="stable")
    source, target = np.divmod(packed[np.diff(packed, prepend=-1) != 0], len(number))
    return source, target


def _stack_coroutines(queue: Integers, row: Integers, begin: Integers, end: Integers) -> None:
    """Spans on one track may not overlap, so coroutines that do get further rows, below zero."""
    coroutines = np.flatnonzero(row == COROUTINE_ROW)
    rows_by_queue: dict[int, list[tuple[int, int]]] = {}  # heaps of (when it is free, row)
    for index in coroutines[np.argsort(begin[coroutines])].tolist():
        rows = rows_by_queue.setdefault(int(queue[index]), [])
        reusable = rows and rows[0][0] <= begin[index]
        row[index] = chosen = heapq.heappop(rows)[1] if reusable else DEVICE_ROW - 1 - len(rows)
        heapq.heappush(rows, (int(end[index]), chosen))


def _tracks(
    kinds: list[Kind], kind: Integers, queue: Integers, row: Integers
) -> tuple[Integers, list[str]]:
    """Each span's track, and the events that name and order the tracks."""
    # A stream keeps its track when a reset gives it a new thread; a pool has one for each thread.
    pooled = np.array([each.queue.pooled for each in kinds])[kind]
    key = queue << 32 | np.where(row < 0, (1 << 20) - row, row * pooled)
    _, examples, track = np.unique(key, return_index=True, return_inverse=True)
    names = []
    for tid, index in enumerate(examples.tolist(), 1):
        label = _label(kinds[kind[index]].queue, int(row[index]))
        names.append(",\n" + _metadata("thread_name", tid, name=label))
        names.append(",\n" + _metadata("thread_sort_index", tid, sort_index=tid))
    return track + 1, names


def _label(queue: RunQueue, row: int) -> str:
    if row == DEVICE_ROW:
        return f"{queue.name} (GPU)"
    if row < 0:
        return f"{queue.name} (tasks {DEVICE_ROW - row})"
    return f"{queue.name}-{row}" if queue.pooled else queue.name


def _metadata(kind: str, tid: int, /, **args: Any) -> str:
    event = {"ph": "M", "name": kind, "pid": os.getpid(), "tid": tid, "ts": 0, "args": args}
    return json.dumps(event, separators=(",", ":"))


def _nanoseconds(times: NDArray[np.float64], since: float) -> Integers:
    return np.maximum((times - since) * 1e9, 0).astype(np.int64)
