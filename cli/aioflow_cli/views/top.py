"""One picture of `aioflow top`."""

from collections.abc import Iterator
from functools import partial

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from aioflow.monitor.client.history import History
from aioflow_cli.views import activities, tables
from aioflow_cli.views.cells import Record, count, duration, percent, size, title
from aioflow_cli.views.inspection import thread_counts
from aioflow_cli.views.plain import NO_SESSION
from aioflow_cli.views.sparkline import Sparkline

__all__ = ["LIMIT", "TOPICS", "picture"]

TOPICS = ("sessions", "threads", "streams", "instructions", "memory")
LIMIT = 40  # instructions and holders asked for; alike ones then share a row

_MOST_HOLDERS = 3
_MOST_OF_A_KIND = 3  # batchers, loaders and so on
_SESSION_LINES = 14  # what a session takes apart from the rows of its three lists


def picture(report: Record, history: History, height: int | None = None) -> Group:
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
        listings = activities.listings(session, _MOST_OF_A_KIND)
        fixed = _SESSION_LINES + sum(len(each.records) + 2 for each in listings)
        rows = None if room is None else max((room // len(detailed) - fixed) // 3, 2)
        yield from _session(session, history, rows)


def _session(session: Record, history: History, rows: int | None) -> Iterator[RenderableType]:
    age = f"up {duration(session['sessions']['age_seconds'])}"
    yield title(session, age, thread_counts(session))
    yield _trends(session, history)
    lists: list[Table | activities.Listing] = []
    if session["instructions"]:
        lists.append(tables.instructions(session["instructions"], session["pending"], rows))
    if session["streams"]:
        busiest = sorted(session["streams"], key=lambda each: -each["pending"])[:rows]
        past = partial(_busy_past, history, session["pid"])
        lists.append(tables.streams(sorted(busiest, key=lambda each: each["id"]), past))
    lists += activities.listings(session, None if rows is None else _MOST_OF_A_KIND)
    threads = sorted(
        session["threads"], key=lambda each: (not each["instruction"], -(each["cpu_percent"] or 0))
    )
    lists.append(tables.threads(threads[:rows]))
    if session["memory"]["holders"]:
        lists.append(tables.holders(session["memory"]["holders"][:_MOST_HOLDERS]))
    for table in lists:
        yield ""
        yield _unfolded(table) if rows is not None and isinstance(table, Table) else table


def _unfolded(table: Table) -> Table:
    """A folded row would push the rest off the screen."""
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
    for label, value, past, remark in (
        ("cpu", percent(load["cpu_percent"]), Sparkline(history.of("cpu", pid), 100), ""),
        ("memory", size(load["resident"]), Sparkline(history.of("resident", pid)), tensors),
        ("pending", count(session["pending"]), Sparkline(history.of("pending", pid)), rate),
    ):
        table.add_row(Text(label, "bold cyan"), value, past, remark)
    return table


def _busy_past(history: History, pid: int, stream: Record) -> Sparkline:
    return Sparkline(history.of("busy", pid, stream["id"]), 100)
