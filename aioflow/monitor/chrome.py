"""Recorded spans in Chrome's trace event format, which Perfetto reads too.

There may be a million events, so whatever they share is formatted once and the rest in bulk.
"""

from __future__ import annotations

import heapq
import itertools
import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from aioflow.monitor import identity
from aioflow.monitor.columns import Column, Integers, beside, digits, lines
from aioflow.monitor.recorder import COROUTINE_ROW, DEVICE_ROW, Spans
from aioflow.runtime import origin

if TYPE_CHECKING:
    from aioflow.runtime.lane import Lane

CLOSING = b"\n]}\n"
_BATCH = 8192
_GAP = 2  # nanoseconds between spans, so that an arrow's end lies in only one


def opening(*, truncated: bool) -> bytes:
    """The start of the file. Every event that follows brings its own comma."""
    process = _metadata("process_name", 0, name=identity.name())
    other = json.dumps({"rank": identity.rank(), "truncated": truncated})
    return f'{{"displayTimeUnit":"ms","otherData":{other},"traceEvents":[\n{process}'.encode()


def events(spans: Spans, arrow_ends: list[int], since: float) -> Iterator[bytes]:
    """Batches of whole events, for the spans that ended after `since`."""
    begin, end = (_nanoseconds(times, since) for times in (spans.begin, spans.end))
    number, row = np.array(spans.number, np.int64), np.array(spans.row, np.int64)
    kept = np.flatnonzero(end > 0)
    if not kept.size:
        return
    on_host = kept[row[kept] != DEVICE_ROW]
    source, target = _arrows(arrow_ends, number, on_host)
    # A thread's clock reading can be from just before another thread released the instruction.
    np.maximum.at(begin, target, np.minimum(end[source], end[target]))
    _stack_coroutines(spans.lane, row, begin, end, kept)
    track, track_names = _tracks(spans.lane, row, kept)
    yield "".join(track_names).encode()

    def place(indices: Integers) -> Column:
        process = f',"pid":{os.getpid()},"tid":'
        return beside(process, digits(track[indices]), ',"ts":', digits(begin[indices], 3))

    heads, length = _heads(spans), np.maximum(end - begin - _GAP, 1)
    for batch in _batches(kept):
        tails = beside(
            digits(number[batch]), "}", place(batch), ',"dur":', digits(length[batch], 3), "}"
        )
        parts = [b""] * (2 * len(batch))
        parts[::2], parts[1::2] = heads[batch].tolist(), lines(tails)
        yield b"".join(parts)
    for batch in _batches(np.arange(len(source))):
        flow = beside('"cat":"dependency","name":"needs","id":', digits(batch + 1))
        start = beside(',\n{"ph":"s",', flow, place(source[batch]), "}")
        yield beside(start, ',\n{"ph":"f","bp":"e",', flow, place(target[batch]), "}").tobytes()


def _batches(indices: Integers) -> Iterator[Integers]:
    return (indices[first : first + _BATCH] for first in range(0, len(indices), _BATCH))


def _heads(spans: Spans) -> NDArray[np.object_]:
    """Each span's event up to its number, formatted once for all that are alike."""
    firsts: dict[tuple[object, ...], int] = {}
    # By id, as hashing a code object visits all its constants.
    kinds = zip(spans.name, map(id, spans.code), spans.offset, spans.status, spans.row, strict=True)
    first_alike = np.fromiter(map(firsts.setdefault, kinds, itertools.count()), np.int64)
    heads = np.empty(len(first_alike), object)
    for index in firsts.values():
        heads[index] = _head(spans, index)
    return heads[first_alike]


def _head(spans: Spans, index: int) -> bytes:
    code = spans.code[index]
    line = json.dumps(code and origin.locate([code, spans.offset[index]]))
    category = "gpu" if spans.row[index] == DEVICE_ROW else "instruction"
    return (
        f',\n{{"ph":"X","cat":"{category}","name":{json.dumps(spans.name[index])},'
        f'"args":{{"issued_at":{line},"status":"{spans.status[index]}","id":'
    ).encode()


def _arrows(ends: list[int], number: Integers, among: Integers) -> tuple[Integers, Integers]:
    """The distinct arrows between spans that are both there, as indices of those."""
    if not among.size:
        return among, among
    by_number = among[np.argsort(number[among], kind="stable")]
    pairs = np.array(ends, np.int64).reshape(-1, 2)
    found = by_number[np.minimum(np.searchsorted(number[by_number], pairs), len(by_number) - 1)]
    # Nested work that wrote a thing ends before its issuer, but that did not wait for it.
    found = found[(number[found] == pairs).all(axis=1) & (pairs[:, 0] < pairs[:, 1])]
    packed = np.sort(found[:, 0] * len(number) + found[:, 1], kind="stable")
    source, target = np.divmod(packed[np.diff(packed, prepend=-1) != 0], len(number))
    return source, target


def _stack_coroutines(
    lanes: list[Lane], row: Integers, begin: Integers, end: Integers, kept: Integers
) -> None:
    """Spans on one track may not overlap, so coroutines that do get further rows, below zero."""
    coroutines = kept[row[kept] == COROUTINE_ROW]
    rows_by_lane: dict[Lane, list[tuple[int, int]]] = {}  # heaps of (when it is free, row)
    for index in coroutines[np.argsort(begin[coroutines])].tolist():
        rows = rows_by_lane.setdefault(lanes[index], [])
        reusable = rows and rows[0][0] <= begin[index]
        row[index] = chosen = heapq.heappop(rows)[1] if reusable else DEVICE_ROW - 1 - len(rows)
        heapq.heappush(rows, (int(end[index]), chosen))


def _tracks(lanes: list[Lane], row: Integers, kept: Integers) -> tuple[Integers, list[str]]:
    """Each span's track, and the events that name and order the tracks."""
    # A stream keeps its track when a reset gives it a new thread; a pool has one for each thread.
    pooled = np.array([lane.pooled for lane in lanes])
    rank = np.where(row < 0, (1 << 20) - row, row * pooled)
    key = np.array([lane.number for lane in lanes], np.int64) << 32 | rank
    keys, examples = np.unique(key[kept], return_index=True)
    names = []
    for tid, index in enumerate(kept[examples].tolist(), 1):
        names.append(
            ",\n" + _metadata("thread_name", tid, name=_label(lanes[index], int(row[index])))
        )
        names.append(",\n" + _metadata("thread_sort_index", tid, sort_index=tid))
    return np.searchsorted(keys, key) + 1, names


def _label(lane: Lane, row: int) -> str:
    if row == DEVICE_ROW:
        return f"{lane.name} (GPU)"
    if row < 0:
        return f"{lane.name} (tasks {DEVICE_ROW - row})"
    return f"{lane.name}-{row}" if lane.pooled else lane.name


def _metadata(kind: str, tid: int, /, **args: Any) -> str:
    event = {"ph": "M", "name": kind, "pid": os.getpid(), "tid": tid, "ts": 0, "args": args}
    return json.dumps(event, separators=(",", ":"))


def _nanoseconds(times: list[float], since: float) -> Integers:
    return np.maximum((np.array(times, np.float64) - since) * 1e9, 0).astype(np.int64)
