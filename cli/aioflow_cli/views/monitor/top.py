"""One frame of `aioflow top`."""

from collections.abc import Iterator
from functools import partial

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from aioflow.monitor.client.history import History
from aioflow_cli.views.monitor import activities, tables
from aioflow_cli.views.monitor.cells import Record, count, duration, percent, size, title
from aioflow_cli.views.monitor.inspect import thread_counts
from aioflow_cli.views.monitor.sparkline import Sparkline
from aioflow_cli.views.plain import NO_SESSION

__all__ = ["LIMIT", "TOPICS", "render"]

TOPICS = ("sessions", "threads", "streams", "instructions", "memory")
LIMIT = 40  # instructions and holders asked for; similar ones then share a row

_MAX_HOLDERS = 3
_MAX_ACTIVITY_ROWS = 3  # for each kind: batchers, loaders and so on
_SESSION_LINES = 14  # a session's height, without the rows of instructions, streams and threads


def render(report: Record, history: History, height: int | None = None) -> Group:
    """Given the screen's `height`, lists are cut to fit, and many sessions get a line each."""
    return Group(*_parts(report, history, height))


def _parts(report: Record, history: History, height: int | None) -> Iterator[RenderableType]:
    sessions, gpus = report["sessions"], report["gpus"]
    if gpus:
        yield tables.gpus(gpus, lambda gpu: Sparkline(history.of("gpu", gpu["index"]), 100))
        yield ""
    if not sessions:
        yield NO_SESSION
        return
    room = None if height is None else height - (len(gpus) + 2 if gpus else 0)
    detailed = sessions
    if len(sessions) > 1:
        yield tables.sessions(sessions)
        yield ""
        if room is not None:
            room -= len(sessions) + 2
            detailed = sessions[: max(room // (_SESSION_LINES + 6), 1)]
    for index, session in enumerate(detailed):
        if index:
            yield ""
        activity_tables = activities.activity_tables(session, _MAX_ACTIVITY_ROWS)
        fixed = _SESSION_LINES + sum(len(each.records) + 2 for each in activity_tables)
        rows = None if room is None else max((room // len(detailed) - fixed) // 3, 2)
        yield from _session(session, history, rows)


def _session(session: Record, history: History, rows: int | None) -> Iterator[RenderableType]:
    age = f"up {duration(session['sessions']['age_seconds'])}"
    yield title(session, age, thread_counts(session))
    yield _trends(session, history)
    lists: list[Table | activities.ActivityTable] = []
    if session["instructions"]:
        lists.append(tables.instructions(session["instructions"], session["pending"], rows))
    if session["streams"]:
        busiest = sorted(session["streams"], key=lambda each: -each["pending"])[:rows]
        trend = partial(_busy_trend, history, session["pid"])
        lists.append(tables.streams(sorted(busiest, key=lambda each: each["id"]), trend))
    lists += activities.activity_tables(session, None if rows is None else _MAX_ACTIVITY_ROWS)
    threads = sorted(
        session["threads"], key=lambda each: (not each["instruction"], -(each["cpu_percent"] or 0))
    )
    lists.append(tables.threads(threads[:rows]))
    if session["memory"]["holders"]:
        lists.append(tables.holders(session["memory"]["holders"][:_MAX_HOLDERS]))
    for table in lists:
        yield ""
        yield _without_wrapping(table) if rows is not None and isinstance(table, Table) else table


def _without_wrapping(table: Table) -> Table:
    """A wrapped row would push the rest off the screen."""
    for column in table.columns:
        column.overflow = "ellipsis"
        for cell in column.cells:
            if isinstance(cell, Text):
                cell.no_wrap = True
    return table


def _trends(session: Record, history: History) -> Table:
    load, pid = session["sessions"], session["pid"]
    tensors = ", ".join(
        f"{each['device']} {size(each['live'])} live + {size(each['cached'])} cached"
        for each in session["memory"]["devices"] or ()
    )
    rate = "" if load["per_second"] is None else f"{count(load['per_second'])} done/s"
    table = Table.grid(padding=(0, 2))
    for justify in ("left", "right", "left", "left"):
        table.add_column(justify=justify, no_wrap=True)
    for label, value, trend, remark in (
        ("cpu", percent(load["cpu_percent"]), Sparkline(history.of("cpu", pid), 100), ""),
        ("memory", size(load["resident"]), Sparkline(history.of("resident", pid)), tensors),
        ("pending", count(session["pending"]), Sparkline(history.of("pending", pid)), rate),
    ):
        table.add_row(Text(label, "bold cyan"), value, trend, remark)
    return table


def _busy_trend(history: History, pid: int, stream: Record) -> Sparkline:
    return Sparkline(history.of("busy", pid, stream["id"]), 100)
