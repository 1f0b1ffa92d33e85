"""What a served function has done, for `fn.stats()`, metrics and `aioflow inspect`."""

from __future__ import annotations

import dataclasses
import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean
from time import monotonic
from typing import Any

from aioflow.serving.core.calls import Call

_RECENT_BATCHES = 100
_SECONDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 25.0, 50.0, 100.0, math.inf),
)
_SIZES = (*(2.0**power for power in range(13)), math.inf)


@dataclasses.dataclass(frozen=True, slots=True)
class Histogram:
    """Observations since the function was decorated, in Prometheus's form."""

    buckets: tuple[tuple[float, int], ...]
    """Each upper bound, rising to infinity, with the number of observations at or below it."""
    count: int
    sum: float

    @property
    def mean(self) -> float:
        """NaN if there are no observations."""
        return self.sum / self.count if self.count else math.nan

    def quantile(self, q: float) -> float:
        """The bound of the bucket that the quantile falls in; NaN if there are no observations."""
        if not 0 <= q <= 1:
            raise ValueError(f"quantile: q must be from 0 to 1, not {q!r}")
        rank = max(q * self.count, 1)
        return next((bound for bound, count in self.buckets if count >= rank), math.nan)


@dataclasses.dataclass(frozen=True, slots=True)
class Stats:
    """A batched or streaming function at one moment, with all instances of a method together."""

    name: str
    kind: str
    """"batched" or "streaming"."""
    queued: int
    running: int
    """Requests that are in a running batch, or hold a slot."""
    paused: int
    """Of those, the ones that sit out steps until their readers catch up."""
    requests: int
    """Requests admitted so far."""
    failed: int
    """Of those, the ones that the function failed."""
    cancelled: int
    """Of those, the ones whose callers left."""
    refused: int
    """Requests that raised `Overloaded` for `max_queue`, at once or when they were shed."""
    shed: int
    """Of those, the ones that had been admitted, and made room for a more urgent one."""
    batches: int
    """Batches, or steps."""
    retries: int
    """Further calls on the halves of batches that failed."""
    emitted: int
    """Values that steps have streamed."""
    wait_seconds: Histogram
    """Each request's time in the queue."""
    run_seconds: Histogram
    """Each step's time, or each batch's with its retries."""
    size: Histogram
    """The requests in each batch or step, before padding."""


class _Buckets:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * len(bounds), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def observe_sorted(self, values: list[float], total: float) -> None:
        """Takes a step for each bucket that they fall in, rather than for each value."""
        start = 0
        while start < len(values):
            bucket = bisect_left(self._bounds, values[start])
            stop = bisect_right(values, self._bounds[bucket], start)
            self._counts[bucket] += stop - start
            start = stop
        self._sum += total

    def histogram(self) -> Histogram:
        counts = list(accumulate(self._counts))
        return Histogram(tuple(zip(self._bounds, counts, strict=True)), counts[-1], self._sum)


class Counters:
    """Written under the session's lock, and read without it."""

    def __init__(self) -> None:
        self.requests = self.failed = self.cancelled = self.refused = self.shed = 0
        self.batches = self.retries = self.emitted = 0
        self.waits, self.runs, self.sizes = _Buckets(_SECONDS), _Buckets(_SECONDS), _Buckets(_SIZES)
        self._recent_sizes: deque[int] = deque(maxlen=_RECENT_BATCHES)
        self._recent_runs: deque[float] = deque(maxlen=_RECENT_BATCHES)
        # Of requests that left the queue together: how many, their total wait and the longest.
        self._recent_waits: deque[tuple[int, float, float]] = deque(maxlen=_RECENT_BATCHES)

    def note_dequeued(self, calls: Sequence[Call]) -> None:
        now = monotonic()
        waits = sorted([now - call.arrived for call in calls])
        self.waits.observe_sorted(waits, total := sum(waits))
        self._recent_waits.append((len(waits), total, waits[-1]))

    def note_batch(self, size: int) -> None:
        self.batches += 1
        self.sizes.observe(size)
        self._recent_sizes.append(size)

    def note_run(self, seconds: float, retries: int, failed: int, emitted: int) -> None:
        self.runs.observe(seconds)
        self._recent_runs.append(seconds)
        self.retries += retries
        self.failed += failed
        self.emitted += emitted

    def snapshot(self, name: str, kind: str, queued: int, running: int, paused: int) -> Stats:
        return Stats(
            *(name, kind, queued, running, paused),
            *(self.requests, self.failed, self.cancelled, self.refused, self.shed),
            *(self.batches, self.retries, self.emitted),
            *(self.waits.histogram(), self.runs.histogram(), self.sizes.histogram()),
        )

    def describe(self) -> dict[str, Any]:
        sizes, runs = self._recent_sizes.copy(), self._recent_runs.copy()
        counts, totals, longest = zip(*self._recent_waits.copy() or [(0, 0.0, 0.0)], strict=True)
        return {
            "batches": self.batches,
            "mean_size": round(fmean(sizes), 2) if sizes else None,
            "mean_wait_seconds": round(sum(totals) / sum(counts), 6) if counts[0] else None,
            "longest_wait_seconds": round(max(longest), 6) if counts[0] else None,
            "mean_run_seconds": round(fmean(runs), 6) if runs else None,
            "requests": self.requests,
            "failed": self.failed,
            "cancelled": self.cancelled,
            "refused": self.refused,
            "retries": self.retries,
        }
