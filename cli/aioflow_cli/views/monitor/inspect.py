"""What `aioflow inspect` prints."""

from collections.abc import Callable, Iterator

from rich.console import RenderableType
from rich.text import Text

from aioflow.jobs.text import printable
from aioflow_cli.views.monitor import activities, ranks, tables
from aioflow_cli.views.monitor.cells import (
    Record,
    SourceLine,
    literal,
    output,
    size,
    source_text,
    title,
)
from aioflow_cli.views.plain import NO_SESSION

__all__ = ["show", "thread_counts"]

Parts = Iterator[RenderableType]


def show(topic: str, report: Record) -> None:
    console = output()
    for part in _parts(topic, report):
        console.print(part)


def thread_counts(session: Record) -> str:
    total = f"{len(session['threads'])} threads"
    if session["max_threads"] is None:
        return total
    return f"{total}; streams use {session['stream_threads']} of at most {session['max_threads']}"


def _parts(topic: str, report: Record) -> Parts:
    sessions = report["sessions"]
    if not sessions:
        yield NO_SESSION
    elif topic == "ranks":
        yield from ranks.parts(report)
    elif topic == "sessions":
        yield tables.sessions(sessions)
        yield from (title(each) for each in sessions if each["problem"])
        for session in sessions:
            if (parts := list(_activities(session))) and len(sessions) > 1:
                parts[:1] = "", title(session)
            yield from parts
    else:
        for index, session in enumerate(sessions):
            if index:
                yield ""
            yield from _TOPICS[topic](session)
    if topic == "memory":
        yield ""
        yield from _gpus(report)


def _threads(session: Record) -> Parts:
    yield title(session, thread_counts(session))
    yield tables.threads(session["threads"])
    for thread in session["threads"]:
        if thread["stack"]:
            yield Text.assemble("\n", literal(thread["name"], "bold"), f" (tid {thread['tid']})")
            yield Text("\n").join(map(_frame, thread["stack"]))


def _frame(frame: Record) -> Text:
    file, number = frame["file"], frame["line"]
    line = Text.assemble(
        "  ", SourceLine(f"{file}:{number}").text, " in ", literal(frame["function"])
    )
    source = source_text(file, number)
    return line.append(f"\n    {printable(source)}", "dim") if source else line


def _streams(session: Record) -> Parts:
    if session["streams"]:
        yield title(session)
        yield tables.streams(session["streams"])
    else:
        yield title(session) if session["problem"] else title(session, "no stream has a thread")
    yield from _activities(session)


def _activities(session: Record) -> Parts:
    for table in activities.activity_tables(session):
        yield ""
        yield table


def _instructions(session: Record) -> Parts:
    listed, pending = session["instructions"], session["pending"]
    if not listed:
        yield title(session) if session["problem"] else title(session, "nothing is pending")
        return
    shown = [f"showing {len(listed):,} (--limit)"] if len(listed) < pending else []
    yield title(session, f"{max(pending, len(listed)):,} pending", *shown)
    yield tables.instructions(listed, pending)


def _memory(session: Record) -> Parts:
    memory = session["memory"]
    host = memory["host"]
    remarks = [f"host memory {size(host['resident'])}", f"peak {size(host['peak'])}"]
    if host["swapped"]:
        remarks.append(f"{size(host['swapped'])} swapped out")
    if memory["queued"]:
        remarks.append(f"{size(memory['queued'])} kept only by queued work")
    yield title(session, *remarks)
    if memory["devices"]:
        yield tables.devices(memory["devices"])
    if memory["holders"]:
        yield ""
        yield tables.holders(memory["holders"])


def _gpus(report: Record) -> Parts:
    if not report["gpus"]:
        yield Text(f"No GPU figures: {printable(report['gpu_problem'])}.")
        return
    yield tables.gpus(report["gpus"])
    processes = tables.gpu_processes(report["gpus"])
    if processes.row_count:
        yield ""
        yield processes


_TOPICS: dict[str, Callable[[Record], Parts]] = {
    "threads": _threads,
    "streams": _streams,
    "instructions": _instructions,
    "memory": _memory,
}
