"""What a batched function has done, for `aioflow inspect`."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from statistics import fmean
from time import monotonic
from typing import Any

from aioflow.serving.requests import Request

_RECENT_BATCHES = 100


class Tally:
    """Written under the session's lock, and read without it."""

    def __init__(self) -> None:
        self.batches = self.requests = self.failed = self.cancelled = self.refused = 0
        self.retries = 0
        self.sizes: deque[int] = deque(maxlen=_RECENT_BATCHES)
        self.waits: deque[tuple[float, float]] = deque(maxlen=_RECENT_BATCHES)  # sum, longest
        self.runs: deque[float] = deque(maxlen=_RECENT_BATCHES)

    def note_taken(self, batch: Sequence[Request]) -> None:
        now = monotonic()
        waits = [now - request.arrived for request in batch]
        self.batches += 1
        self.sizes.append(len(batch))
        self.waits.append((sum(waits), max(waits)))

    def note_run(self, seconds: float, *, retries: int, failed: int) -> None:
        self.runs.append(seconds)
        self.retries += retries
        self.failed += failed

    def describe(self) -> dict[str, Any]:
        sizes, waits, runs = self.sizes.copy(), self.waits.copy(), self.runs.copy()
        waited = sum(total for total, _ in waits)
        return {
            "batches": self.batches,
            "mean_size": round(fmean(sizes), 2) if sizes else None,
            "mean_wait_seconds": round(waited / sum(sizes), 6) if sizes else None,
            "longest_wait_seconds": round(max(each for _, each in waits), 6) if waits else None,
            "mean_run_seconds": round(fmean(runs), 6) if runs else None,
            "requests": self.requests,
            "failed": self.failed,
            "cancelled": self.cancelled,
            "refused": self.refused,
            "retries": self.retries,
        }
