"""aioflow's figures for Prometheus: `prometheus_client.REGISTRY.register(Collector())`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

try:
    from prometheus_client import registry
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
except ModuleNotFoundError as _missing:
    _missing.add_note("aioflow.metrics needs prometheus-client; install the `metrics` extra")
    raise

from aioflow.monitor.server import memory, snapshots
from aioflow.runtime import scheduler, state

__all__ = ["Collector"]

# Each row is a metric's name after its prefix, the field that holds its value, and its help text.
# A name that ends in `_total` is a counter, and any other a gauge.
Table = Sequence[tuple[str, str, str]]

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


class Collector(registry.Collector):
    """Reports this process's streams, queues and memory to a prometheus-client registry.

    It reads counters that are kept anyway, only when scraped. A scrape waits for no work and
    starts no session. Streams that share a name are added together.
    """

    def collect(self) -> Iterator[Metric]:
        yield from _families("aioflow", _SESSION, {}, [_session()])
        streams = [each | {"threads": len(each["tids"])} for each in snapshots.streams()]
        labels = {"stream": "name", "device": "device"}
        yield from _families("aioflow_stream", _STREAMS, labels, streams)
        devices = [each for each in memory.devices() if each["live"] is not None]
        yield from _families("aioflow_memory", _MEMORY, {"device": "device"}, devices)

    def describe(self) -> Iterator[Metric]:
        """Lets a registry refuse a second collector, and filter by name."""
        return self.collect()


def _session() -> dict[str, int]:
    return {
        "issued": scheduler.issued,
        "pending": len(scheduler.pending),
        "held": scheduler.held_bytes,
        "threads": scheduler.pool.thread_count(),
        "resets": state.resets,
    }


def _families(
    prefix: str, table: Table, labels: Mapping[str, str], records: Iterable[Mapping[str, Any]]
) -> Iterator[Metric]:
    """A family for each row of `table`. `labels` maps each label to the field with its value."""
    # Prometheus rejects a repeated series, so records with the same labels are summed.
    series: defaultdict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for record in records:
        key = tuple(_label(record[field]) for field in labels.values())
        series[key].update({field: record[field] for _, field, _ in table})
    for name, field, text in table:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"{prefix}_{name}", text, labels=list(labels))
        for key, values in series.items():
            family.add_metric(key, values[field])
        yield family


def _label(name: str) -> str:
    """A name made from a file's may hold surrogates, which would fail the whole scrape."""
    return name.encode(errors="backslashreplace").decode()
