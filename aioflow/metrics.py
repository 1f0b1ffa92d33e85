"""aioflow's figures for Prometheus: `prometheus_client.REGISTRY.register(Collector())`."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

try:
    from prometheus_client import registry
    from prometheus_client.core import (
        CounterMetricFamily,
        GaugeMetricFamily,
        HistogramMetricFamily,
        Metric,
    )
    from prometheus_client.utils import floatToGoString
except ModuleNotFoundError as _missing:
    _missing.add_note("aioflow.metrics needs prometheus-client; install the `metrics` extra")
    raise

from aioflow.monitor.server import memory, snapshots
from aioflow.runtime import hooks, scheduler, state
from aioflow.serving import Histogram, Stats, all_stats

__all__ = ["Collector"]

# Each row has a metric's name after its prefix, the field that holds its value, and its help text.
Table = Sequence[tuple[str, str, str]]
Series = Mapping[tuple[str, ...], list[Mapping[str, Any]]]  # records, by their labels' values

_SESSION: Table = (
    ("instructions_issued_total", "issued", "Instructions issued."),
    ("instructions_pending", "pending", "Instructions that are waiting or running."),
    ("memory_pending_bytes", "held", "Memory that only pending instructions keep alive."),
    ("threads", "threads", "Threads that count against max_threads."),
    ("resets_total", "resets", "Resets of the session."),
)
_STREAMS: Table = (
    ("instructions_pending", "pending", "Instructions that are waiting or running."),
    ("instructions_ready", "ready", "Instructions that lack only a free thread."),
    ("instructions_running", "running", "Instructions that are running."),
    ("instructions_completed_total", "completed", "Instructions that have run."),
    ("busy_seconds_total", "busy_seconds", "Time that the stream's threads spent in functions."),
    ("threads", "threads", "The stream's threads."),
)
_MEMORY: Table = (
    ("live_bytes", "live", "Memory in tensors; on the CPU, those of 64 KiB or more."),
    ("cached_bytes", "cached", "Free memory that is kept for reuse."),
)
_SERVING: Table = (
    ("requests_queued", "queued", "Requests that wait for a batch or a slot."),
    ("requests_running", "running", "Requests that are in a running batch, or hold a slot."),
    ("requests_paused", "paused", "Streaming requests that wait for a slow reader."),
    ("requests_total", "requests", "Requests admitted."),
    ("requests_failed_total", "failed", "Requests that the function failed."),
    ("requests_cancelled_total", "cancelled", "Requests whose callers left."),
    ("requests_refused_total", "refused", "Requests that met a full queue, shed ones included."),
    ("requests_shed_total", "shed", "Admitted requests that made room for more urgent ones."),
    ("batches_total", "batches", "Batches or steps."),
    ("retries_total", "retries", "Further calls on the halves of batches that failed."),
    ("values_emitted_total", "emitted", "Values that steps have streamed."),
)
_PIPELINES: Table = (
    ("items_total", "items", "Results that the stage has given."),
    ("failures_total", "failures", "Items on which it failed."),
    ("busy_seconds_total", "busy_seconds", "Time at work, averaged over its workers."),
    ("starved_seconds_total", "starved_seconds", "Time without input, likewise."),
    ("blocked_seconds_total", "blocked_seconds", "Time with a full queue, likewise."),
    ("items_queued", "queued", "Results that wait for the next stage."),
    ("queued_bytes", "queued_bytes", "The memory that those hold."),
    ("bottleneck", "bottleneck", "1 for the stage that holds up the others."),
)
_SERVING_HISTOGRAMS: Table = (
    ("wait_seconds", "wait_seconds", "Each request's time in the queue."),
    ("run_seconds", "run_seconds", "The time of each batch or step."),
    ("batch_size", "size", "The requests in each batch or step."),
)


class Collector(registry.Collector):
    """Reports batched and streaming functions, pipelines, streams, queues and memory.

    It reads counters that are kept anyway, and only when scraped. A scrape waits for no work and
    starts no session. Functions or streams that share a name are added together, since Prometheus
    rejects a repeated series. When one of those is dropped the sum falls, which Prometheus takes
    for a restart, so give each a name of its own.
    """

    def __init__(self) -> None:
        self._busy_seconds: dict[int, float] = {}  # by stream, as last reported; replaced whole

    def collect(self) -> Iterator[Metric]:
        yield from _scalars("aioflow", _SESSION, [], {(): [_session()]})
        series = _group(self._streams(), "name", "device")
        yield from _scalars("aioflow_stream", _STREAMS, ["stream", "device"], series)
        series = _group([each for each in memory.devices() if each["live"] is not None], "device")
        yield from _scalars("aioflow_memory", _MEMORY, ["device"], series)
        series, labels = _group(map(_fields, all_stats()), "name", "kind"), ["function", "kind"]
        yield from _scalars("aioflow_serving", _SERVING, labels, series)
        yield from _histograms("aioflow_serving", _SERVING_HISTOGRAMS, labels, series)
        series = _group(hooks.activities.get("pipelines", list)(), "pipeline", "name")
        yield from _scalars("aioflow_pipeline", _PIPELINES, ["pipeline", "stage"], series)

    def describe(self) -> Iterator[Metric]:
        """Lets a registry refuse a second collector, and filter by name."""
        return self.collect()

    def _streams(self) -> list[dict[str, Any]]:
        streams, last = snapshots.streams(), self._busy_seconds
        for each in streams:
            each["threads"] = len(each["tids"])
            # The time of work in progress is a slight overestimate, and a counter may not fall.
            each["busy_seconds"] = max(each["busy_seconds"], last.get(each["id"], 0))
        self._busy_seconds = {each["id"]: each["busy_seconds"] for each in streams}
        return streams


def _session() -> dict[str, int]:
    return {
        "issued": scheduler.issued,
        "pending": len(scheduler.pending),
        "held": scheduler.held_bytes,
        "threads": scheduler.pool.thread_count(),
        "resets": state.resets,
    }


def _fields(stats: Stats) -> dict[str, Any]:
    return {field.name: getattr(stats, field.name) for field in dataclasses.fields(stats)}


def _group(records: Iterable[Mapping[str, Any]], *fields: str) -> Series:
    series = defaultdict(list)
    for record in records:
        # A name made from a file's may hold surrogates, which would fail the whole scrape.
        key = tuple(record[each].encode(errors="backslashreplace").decode() for each in fields)
        series[key].append(record)
    return series


def _scalars(prefix: str, table: Table, labels: list[str], series: Series) -> Iterator[Metric]:
    for name, field, text in table:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"{prefix}_{name}", text, labels=labels)
        for key, records in series.items():
            family.add_metric(key, sum(each[field] for each in records))
        yield family


def _histograms(prefix: str, table: Table, labels: list[str], series: Series) -> Iterator[Metric]:
    for name, field, text in table:
        family = HistogramMetricFamily(f"{prefix}_{name}", text, labels=labels)
        for key, records in series.items():
            parts: list[Histogram] = [each[field] for each in records]
            buckets = [
                (floatToGoString(alike[0][0]), sum(count for _, count in alike))  # type: ignore[no-untyped-call]
                for alike in zip(*[each.buckets for each in parts], strict=True)
            ]
            family.add_metric(key, buckets, sum(each.sum for each in parts))
        yield family
