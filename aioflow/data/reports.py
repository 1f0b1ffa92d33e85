"""The loops over pipelines that `inspect`, `top`, metrics and traces show.

Those that are running, and the last few that ended: a trace is often written, and a short loop
scraped, only once the pipeline itself is gone.
"""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections import deque
from time import monotonic
from typing import Any

from aioflow.data.engine.run import alive
from aioflow.data.engine.stats import CONSUMER, Meter, Stats, summarize
from aioflow.runtime import Callsite, hooks, locate

_REMEMBERED = 8

# Both are shared without a lock, in single operations.
_running: weakref.WeakValueDictionary[int, Report] = weakref.WeakValueDictionary()
_ended: deque[Report] = deque(maxlen=_REMEMBERED)
_numbers = itertools.count()


class Report:
    """One loop's counters. It holds none of the pipeline's items or functions."""

    def __init__(self, name: str, callsite: Callsite, meters: list[Meter], consumer: Meter) -> None:
        self.name, self._made_at = name, locate(callsite)
        self._meters, self._consumer = meters, consumer
        self._number = next(_numbers)
        _running[self._number] = self

    def end(self) -> None:
        if _running.pop(self._number, None) is not None:
            _ended.append(self)

    def stats(self) -> Stats:
        return summarize(self._meters, self._consumer)

    def records(self) -> list[dict[str, Any]]:
        """One for each stage, and one for the loop that reads them."""
        stats, stopped_at = self.stats(), self._consumer.stopped_at
        consumer = dataclasses.replace(
            self._consumer.read(), bottleneck=stats.bottleneck == CONSUMER
        )
        return [
            {
                **dataclasses.asdict(each),
                "pipeline": self.name,
                "ended_seconds": None if stopped_at is None else monotonic() - stopped_at,
                "made_at": self._made_at,
            }
            for each in (*stats, consumer)
        ]


def _records() -> list[dict[str, Any]]:
    """An ended loop gives way to a later one of its name, which metrics would add it to."""
    running, latest = alive(_running), {each.name: each for each in _ended.copy()}
    for each in running:
        latest.pop(each.name, None)
    return [record for each in (*running, *latest.values()) for record in each.records()]


hooks.activities["pipelines"] = _records
hooks.forked += [_running.clear, _ended.clear]
