"""The stages of a session's pipelines, as rows that fit 80 columns and mark the bottleneck."""

from aioflow.jobs.text import shorten
from aioflow_cli.views.monitor.cells import Record

__all__ = ["stage_rows"]

_TIMES = "busy", "starved", "blocked"
_MOST_LIVE_ROWS = 8
_LONGEST_NAME = 20


def stage_rows(stages: list[Record], *, live: bool) -> list[Record]:
    """A `live` view has only the loops that are running, and if those are many their busiest."""
    rows = [_row(each) for each in stages if not live or each["ended_seconds"] is None]
    if live:
        busiest = sorted(rows, key=lambda row: (not row["bottleneck"], -row["busy_percent"]))
        rows = [row for row in rows if any(row is each for each in busiest[:_MOST_LIVE_ROWS])]
    return rows


def _row(stage: Record) -> Record:
    whole = sum(stage[f"{name}_seconds"] for name in _TIMES) or 1
    return {
        "name": f"{shorten(stage['pipeline'], _LONGEST_NAME)}: {stage['name']}",
        "bottleneck": "yes" if stage["bottleneck"] else "",
        "per_second": stage["items_per_second"],
        **{f"{name}_percent": 100 * stage[f"{name}_seconds"] / whole for name in _TIMES},
        "failed": stage["failures"],
        "items": stage["items"],
        "queued": stage["queued"],
        "runs_on": f"{stage['kind']} x{stage['concurrency']}",
        "state": "running" if stage["ended_seconds"] is None else "ended",
        "made_at": stage["made_at"],
    }
