"""Where each stage's time goes, and which stage holds up the others."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from time import monotonic

CONSUMER = "consumer"


@dataclasses.dataclass(frozen=True)
class StageStats:
    """The times are averages over the stage's workers, so they add up to the time it has run.

    A worker is starved while it has no input, and blocked while the stage's queue is full.
    """

    name: str
    kind: str
    concurrency: int
    bottleneck: bool
    items: int
    items_per_second: float
    busy_seconds: float
    starved_seconds: float
    blocked_seconds: float
    failures: int
    queued: int
    queued_bytes: int


class Stats(tuple[StageStats, ...]):
    """A record for each stage, the source first. It prints as a table."""

    __slots__ = ()

    @property
    def bottleneck(self) -> str | None:
        """The busiest stage's name, or "consumer" if the loop that reads the pipeline is busier."""
        if not any(each.items for each in self):
            return None
        return next((each.name for each in self if each.bottleneck), CONSUMER)

    def __str__(self) -> str:
        rows = [["stage", "runs on", "items", "per second", "busy", "starved", "blocked", "failed"]]
        for each in self:
            times = each.busy_seconds, each.starved_seconds, each.blocked_seconds
            shares = [f"{seconds / (sum(times) or 1):.0%}" for seconds in times]
            counts = [str(each.items), f"{each.items_per_second:.1f}", *shares, str(each.failures)]
            rows.append([each.name, f"{each.kind} x{each.concurrency}", *counts])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{{:{'<' if at < 2 else '>'}{width}}}" for at, width in enumerate(widths)]
        lines = ["  ".join(formats).format(*row) for row in rows]
        return "\n".join([*lines, f"bottleneck: {self.bottleneck or 'none yet'}"])


class Meter:
    """One stage's counters, which outlive its run. Written under the run's lock; read without."""

    def __init__(self, name: str, kind: str, concurrency: int) -> None:
        self.name, self.kind, self.concurrency = name, kind, concurrency
        self.items = self.failures = self.queued = self.queued_bytes = 0
        self.stopped_at: float | None = None
        self._since = monotonic()
        self._running, self._full = 0, False
        self._busy = self._starved = self._blocked = 0.0

    def note(self, running: int, full: bool) -> None:
        """From now on this many workers are busy, and the others blocked if `full`."""
        if (running != self._running or full != self._full) and self.stopped_at is None:
            now = monotonic()
            self._busy, self._starved, self._blocked = self._times(now)
            self._since, self._running, self._full = now, running, full

    def stop(self) -> None:
        if self.stopped_at is None:
            self.stopped_at = monotonic()

    def read(self) -> StageStats:
        times = self._times(self.stopped_at or monotonic())
        rate = self.items / (sum(times) or 1)
        head = self.name, self.kind, self.concurrency, False, self.items, rate
        return StageStats(*head, *times, self.failures, self.queued, self.queued_bytes)

    def _times(self, now: float) -> tuple[float, float, float]:
        passed = max(now - self._since, 0.0)
        busy = passed * self._running / self.concurrency
        if self._full:
            return self._busy + busy, self._starved, self._blocked + passed - busy
        return self._busy + busy, self._starved + passed - busy, self._blocked


def summarize(meters: Sequence[Meter], consumer: Meter) -> Stats:
    records = [meter.read() for meter in meters]
    busiest = max(records, key=lambda each: each.busy_seconds)
    if busiest.busy_seconds > consumer.read().busy_seconds:
        records[records.index(busiest)] = dataclasses.replace(busiest, bottleneck=True)
    return Stats(records)
