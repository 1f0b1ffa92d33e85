"""One table for each kind of thing in a report. `inspect` and `top` both draw them."""

import itertools
from collections.abc import Callable

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from aioflow_cli.views.monitor.cells import (
    Record,
    SourceLine,
    count,
    duration,
    grid,
    literal,
    percent,
    size,
    state,
)

__all__ = [
    "devices",
    "gpu_processes",
    "gpus",
    "holders",
    "instructions",
    "sessions",
    "streams",
    "threads",
]

Trend = Callable[[Record], RenderableType]


def sessions(listed: list[Record]) -> Table:
    table = grid(
        ">pid",
        "name",
        ">rank",
        "status",
        ">age",
        ">cpu",
        ">memory",
        ">threads",
        ">pending",
        ">done/s",
        ">resets",
    )
    for each in listed:
        load = each["sessions"]
        table.add_row(
            str(each["pid"]),
            literal(each["name"], "bold"),
            _count_or_dash(each["rank"]),
            state(each["status"]),
            duration(load["age_seconds"]),
            percent(load["cpu_percent"]),
            size(load["resident"]),
            *map(
                _count_or_dash,
                (load["threads"], each["pending"], load["per_second"], each["resets"]),
            ),
        )
    return table


def threads(listed: list[Record]) -> Table:
    table = grid(">tid", "thread", "owner", "state", ">cpu", "instruction", ">for", "issued at")
    for each in listed:
        instruction = each["instruction"] or {}
        table.add_row(
            str(each["tid"]),
            literal(each["name"]),
            literal(each["owner"] or "unknown"),
            state(each["state"]),
            percent(each["cpu_percent"]),
            literal(instruction.get("name"), "bold"),
            duration(instruction.get("seconds")),
            SourceLine(instruction.get("issued_at")),
        )
    return table


def streams(listed: list[Record], trend: Trend | None = None) -> Table:
    """With `trend`, the last column is a sparkline instead of the line that made the stream."""
    last = "made at" if trend is None else ""
    table = grid(
        "stream", "device", ">threads", ">pending", ">running", ">done", ">done/s", ">busy", last
    )
    for each in listed:
        figures = ("threads", "pending", "running", "completed", "per_second")
        table.add_row(
            literal(each["name"], "bold"),
            each["device"],
            *[count(each[name]) for name in figures],
            percent(each["busy_percent"]),
            SourceLine(each["made_at"]) if trend is None else trend(each),
        )
    return table


def instructions(listed: list[Record], pending: int, max_rows: int | None = None) -> Table:
    """Waiting instructions from the same line share a row, since a loop issues many."""
    similar: dict[object, list[Record]] = {}
    for each in listed:
        causes = [(cause["name"], cause["reason"]) for cause in each["waits_for"]]
        key = (each["name"], each["issued_at"], each["state"], each["stream"], *causes)
        similar.setdefault(key if each["seconds"] is None else each["id"], []).append(each)
    table = grid(">id", "instruction", "state", ">for", "stream", "issued at", "waits for")
    at_least = "+" if len(listed) < pending else ""
    for first, *more in itertools.islice(similar.values(), max_rows):
        table.add_row(
            str(first["id"]),
            literal(first["name"], "bold").append(
                f" x{len(more) + 1:,}{at_least}" if more else "", "not bold"
            ),
            state(first["state"]),
            duration(first["seconds"]),
            literal(first["stream"]),
            SourceLine(first["issued_at"]),
            Text(", ").join(map(_cause, first["waits_for"])),
        )
    return table


def devices(listed: list[Record]) -> Table:
    table = grid("device", ">live", ">cached")
    for each in listed:
        gpu = "" if each["gpu"] is None else f" (GPU {each['gpu']})"
        table.add_row(each["device"] + gpu, size(each["live"]), size(each["cached"]))
    return table


def holders(listed: list[Record]) -> Table:
    table = grid(">holds", ">tensors", "device", "made at")
    for each in listed:
        made_at = SourceLine(each["made_at"] or "an unrecorded line")
        table.add_row(size(each["bytes"]), count(each["tensors"]), each["device"], made_at)
    return table


def gpus(listed: list[Record], trend: Trend | None = None) -> Table:
    table = grid(">GPU", "name", ">used", ">total", ">busy", "uuid" if trend is None else "")
    for each in listed:
        table.add_row(
            str(each["index"]),
            literal(each["name"] or "unknown", "bold"),
            size(each["used"]),
            size(each["total"]),
            percent(each["utilization_percent"]),
            literal(each["uuid"] or "unknown") if trend is None else trend(each),
        )
    return table


def gpu_processes(listed: list[Record]) -> Table:
    table = grid(">GPU", ">pid", ">used", "ours", "process")
    for gpu in listed:
        if gpu["processes"] is None:
            table.add_row(str(gpu["index"]), "unknown", "unknown")
        for each in gpu["processes"] or ():
            ours = Text("yes", "green") if each["ours"] else "no"
            name = literal(each["name"] or "unknown")
            table.add_row(str(gpu["index"]), str(each["pid"]), size(each["used"]), ours, name)
    return table


def _cause(cause: Record) -> Text:
    return Text.assemble(
        literal(cause["name"]), f" #{cause['id']} (", literal(cause["reason"]), ")"
    )


def _count_or_dash(value: float | None) -> str:
    return "-" if value is None else count(value)
