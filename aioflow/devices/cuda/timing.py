"""When launches really ran on the device, for traces. Nothing here runs unless one is recording."""

from __future__ import annotations

import threading
from collections import deque
from time import monotonic
from typing import Any, NamedTuple

import cupy

from aioflow.runtime import Node, hooks

# CUDA gives elapsed time as float32 milliseconds, so a new anchor keeps it precise.
_ANCHOR_SECONDS = 2.0


class _Anchor(NamedTuple):
    """An event on an idle stream completes at once, which ties the device's clock to the host's."""

    moment: float
    event: Any


class _Span(NamedTuple):
    launch: int
    instruction: Node
    anchor: _Anchor
    start: Any
    end: Any


class LaunchTimer:
    """Times one stream's launches on its thread. That thread or the watcher reports them."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._idle_stream = cupy.cuda.Stream(non_blocking=True)
        self._anchor = self._new_anchor()
        self._spans: deque[_Span] = deque()
        self._taking = threading.Lock()
        self._spare_events: list[Any] = []

    def start(self) -> Any:
        if monotonic() > self._anchor.moment + _ANCHOR_SECONDS:
            self._anchor = self._new_anchor()
        return self._record_event()

    def stop(self, start: Any, instruction: Node, launch: int) -> None:
        self._spans.append(_Span(launch, instruction, self._anchor, start, self._record_event()))

    def report(self, through: int) -> None:
        """Hand the trace the first `through` launches, which the device has completed."""
        while (span := self._take(through)) is not None:
            if (tracer := hooks.device_tracer) is not None:
                span.anchor.event.synchronize()  # returns at once, but timing needs it complete
                begin = span.anchor.moment + _seconds(span.anchor.event, span.start)
                tracer(span.instruction, begin, begin + _seconds(span.start, span.end))
            self._spare_events += (span.start, span.end)

    def _take(self, through: int) -> _Span | None:
        with self._taking:
            due = self._spans and self._spans[0].launch <= through
            return self._spans.popleft() if due else None

    def _record_event(self) -> Any:
        event = self._spare_events.pop() if self._spare_events else cupy.cuda.Event()
        event.record(self._stream)
        return event

    def _new_anchor(self) -> _Anchor:
        event = cupy.cuda.Event(block=True)
        moment = monotonic()
        event.record(self._idle_stream)
        return _Anchor(moment, event)


def _seconds(earlier: Any, later: Any) -> float:
    return float(cupy.cuda.get_elapsed_time(earlier, later)) / 1000
