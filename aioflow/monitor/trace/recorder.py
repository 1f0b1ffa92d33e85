"""A ring buffer of the latest instructions that ran, shared by the traces that are open.

This runs once an instruction, so it only appends bytes. It keeps no instruction, which would keep
its result alive.
"""

from __future__ import annotations

import itertools
import struct
from collections import deque
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aioflow.runtime import USER, Callsite, Failure, Node, RunQueue, ThreadWorker, user_frame

MAX_SPANS = 200_000
# A span's row is its thread's index in the stream, or one of these.
COROUTINE_ROW = -1
DEVICE_ROW = -2

_CHUNKS = 20
_MAX_ARROW_BYTES = 2 << 20  # a chunk with this many bytes of arrows is full, however few spans
_SPAN = np.dtype([("number", "i8"), ("kind", "i8"), ("row", "i8"), ("begin", "f8"), ("end", "f8")])
_pack_span = struct.Struct("qqqdd").pack
_pack_arrow = struct.Struct("qq").pack  # the numbers of two instructions: from, to
_NO_KIND = (None,) * 4
_NO_FRAME: Callsite = [None, 0]
_next_kind = itertools.count().__next__


class Kind(NamedTuple):
    """What many spans have in common."""

    name: str
    code: CodeType | None
    offset: int
    queue: RunQueue
    status: str
    batch_size: int  # zero unless it is a batch or a step of a served function


class Recording(NamedTuple):
    spans: NDArray[Any]  # with the fields of `_SPAN`
    kinds: dict[int, Kind]
    arrows: NDArray[np.int64]
    truncated: bool
    began: float


class Chunk:
    """One segment of the ring. It needs no lock: each append is atomic under the GIL."""

    __slots__ = ("arrows", "kinds", "known", "recent", "room", "spans")

    def __init__(self) -> None:
        self.spans = bytearray()
        self.arrows = bytearray()
        self.room = -(-MAX_SPANS // _CHUNKS)
        self.kinds: dict[int, Kind] = {}
        self.known: dict[tuple[object, ...], int] = {}
        # A cache, by bytecode offset, of the last "ok" kind: its number, name, code and queue.
        self.recent: dict[int, tuple[Any, ...]] = {}

    def add(self, ran: Node, row: int, status: str, begin: float, end: float) -> None:
        code, offset = user_frame(ran.callsite) or _NO_FRAME
        size = ran.batch_size
        key = ran.name, id(code), offset, ran.queue, status, size  # hashing a code object is slow
        if (kind := self.known.get(key)) is None:
            kind = _next_kind()
            self.kinds[kind] = Kind(ran.name, code, offset, ran.queue, status, size)
            self.known[key] = kind
        if status == "ok" and not size:
            self.recent[offset] = kind, ran.name, code, ran.queue
        self.spans += _pack_span(ran.number, kind, row, begin, end)


class Recorder:
    def __init__(self) -> None:
        self._chunk = Chunk()
        self._chunks = deque([self._chunk], maxlen=_CHUNKS + 1)
        self._has_dropped = False

    def record(
        self,
        ran: Node,
        failure: Failure | None,
        worker: ThreadWorker | None,
        begin: float,
        end: float,
    ) -> None:
        chunk = self._chunk if self._chunk.room > 0 else self._next_chunk()
        chunk.room -= 1
        row = COROUTINE_ROW if worker is None else worker.slot
        frame = ran.callsite or _NO_FRAME
        kind, name, code, queue = chunk.recent.get(frame[1], _NO_KIND)
        if failure is not None:
            chunk.add(ran, row, "cancelled" if failure.is_cancellation else "failed", begin, end)
        elif code is frame[0] and name == ran.name and queue is ran.queue and not ran.batch_size:
            chunk.spans += _pack_span(ran.number, kind, row, begin, end)  # 1 µs less than `add`
        else:
            chunk.add(ran, row, "ok", begin, end)
        for source in ran.inputs:
            chunk.arrows += _pack_arrow(source.number, ran.number)
        if ran.reads or ran.writes:
            _record_data_dependencies(ran, chunk.arrows)
            if len(chunk.arrows) > _MAX_ARROW_BYTES:
                chunk.room = 0

    def record_on_device(self, ran: Node, begin: float, end: float) -> None:
        self._chunk.room -= 1
        self._chunk.add(ran, DEVICE_ROW, "ok", begin, end)

    def since(self, moment: float, last: Chunk) -> Recording:
        """The spans that ended after `moment`, followed by those of `last`."""
        chunks = [*self._chunks, last]
        held = np.frombuffer(b"".join([bytes(chunk.spans) for chunk in chunks]), _SPAN)
        arrows = np.frombuffer(b"".join([bytes(chunk.arrows) for chunk in chunks]), np.int64)
        kinds: dict[int, Kind] = {}
        for chunk in chunks:  # copied after the spans, so that every span's kind is there
            kinds |= chunk.kinds
        spans = held[held["end"] > moment]
        truncated = len(spans) > MAX_SPANS or (self._has_dropped and len(spans) == len(held))
        return Recording(spans[-MAX_SPANS:], kinds, arrows.reshape(-1, 2), truncated, moment)

    def _next_chunk(self) -> Chunk:
        new = Chunk()
        if self._chunk.room <= 0:  # else another thread was first
            self._chunk = new
            self._has_dropped = len(self._chunks) > _CHUNKS
            self._chunks.append(new)
        return self._chunk


def _record_data_dependencies(ran: Node, arrows: bytearray) -> None:
    """Arrows through tensors and resources, even from writers that the scheduler has forgotten."""
    number, overwritten = ran.number, False
    # What an op writes is either new or also among its reads.
    for record in (*ran.reads, *ran.writes) if ran.kind == USER else ran.reads:
        if record.traced_writer:
            arrows += _pack_arrow(record.traced_writer, number)
        if record.writer is not None and record.writer is not ran:
            overwritten = True
    for record in ran.writes:
        record.traced_writer = number
    if overwritten:  # then a writer is waiting for this one
        for later in tuple(ran.successors or ()):
            arrows += _pack_arrow(number, later.number)
