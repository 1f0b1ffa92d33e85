"""Remembers the latest instructions that ran, for the traces that are open.

This runs once an instruction, so it only appends plain values to rings. It keeps no instruction,
which would keep its result, and no container, which the garbage collector would have to visit.
"""

from __future__ import annotations

from collections import deque
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple

from aioflow.runtime import edges, origin
from aioflow.runtime.states import USER

if TYPE_CHECKING:
    from aioflow.runtime.failure import Failure
    from aioflow.runtime.instruction import Instruction
    from aioflow.runtime.lane import Lane
    from aioflow.runtime.worker import Worker

MOST_SPANS = 200_000
# The row of a function is its thread's slot.
COROUTINE_ROW = -1
DEVICE_ROW = -2


class Spans(NamedTuple):
    """In columns, ordered by when they were recorded."""

    number: list[int]
    name: list[str]
    code: list[CodeType | None]
    offset: list[int]
    lane: list[Lane]
    row: list[int]
    status: list[str]
    begin: list[float]
    end: list[float]


_FIELDS = len(Spans._fields)


class Recorder:
    """Any thread may record: each addition to a ring is a single step."""

    def __init__(self) -> None:
        self._spans: deque[Any] = deque(maxlen=_FIELDS * MOST_SPANS)
        self._arrows: deque[int] = deque(maxlen=2 * 2 * MOST_SPANS)  # pairs of numbers: from, to
        self._users_files: set[str] = set()

    def record(
        self,
        ran: Instruction[Any],
        failure: Failure | None,
        worker: Worker | None,
        begin: float,
        end: float,
    ) -> None:
        number, frame = ran._number, ran._origin
        if not frame or frame[0].co_filename not in self._users_files:  # saves 1 µs
            frame = self._user_frame(frame)
        row = COROUTINE_ROW if worker is None else worker.slot
        status = "ok" if failure is None else "cancelled" if failure.is_cancellation else "failed"
        self._spans.extend(
            (number, ran.name, frame[0], frame[1], ran._lane, row, status, begin, end)
        )
        for source in ran._inputs:
            self._arrows.extend((source._number, number))
        if ran._reads or ran._writes:
            self._record_sharing(ran, number)

    def record_on_device(self, ran: Instruction[Any], begin: float, end: float) -> None:
        self._spans.extend(self.fields(ran, DEVICE_ROW, "ok", begin, end))

    def fields(
        self, instruction: Instruction[Any], row: int, status: str, begin: float, end: float
    ) -> tuple[Any, ...]:
        code, offset = self._user_frame(instruction._origin)
        number, name, lane = instruction._number, instruction.name, instruction._lane
        return number, name, code, offset, lane, row, status, begin, end

    def spans(self, extra: list[tuple[Any, ...]]) -> Spans:
        flat = list(self._spans)
        for fields in extra:
            flat += fields
        return Spans(*[flat[column::_FIELDS] for column in range(_FIELDS)])

    def arrows(self) -> list[int]:
        return list(self._arrows)

    def has_forgotten(self, since: float) -> bool:
        return len(self._spans) == self._spans.maxlen and self._spans[_FIELDS - 1] >= since

    def _record_sharing(self, ran: Instruction[Any], number: int) -> None:
        """Arrows from the last writers, even finished ones, which the scheduler has forgotten."""
        overwritten = False
        # An op's result is new, or else it is among what the op reads.
        for record in (*ran._reads, *ran._writes) if ran._kind == USER else ran._reads:
            try:
                if record.traced_writer:
                    self._arrows.extend((record.traced_writer, number))
            except AttributeError:
                record.traced_writer = 0
            if record.writer is not None and record.writer is not ran:
                overwritten = True
        for record in ran._writes:
            record.traced_writer = number
        if overwritten:  # then a writer is waiting for this one
            for later in tuple(edges.successors(ran)):
                self._arrows.extend((number, later._number))

    def _user_frame(self, stack: origin.Origin) -> origin.Origin:
        frame = origin.user_frame(stack)
        if not frame:
            return [None, 0]
        self._users_files.add(frame[0].co_filename)
        return frame
