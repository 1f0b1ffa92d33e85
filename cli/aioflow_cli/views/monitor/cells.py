"""Figures, names and tables as the monitoring views show them."""

import contextlib
import linecache
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.measure import Measurement
from rich.table import Column, Table
from rich.text import Text

from aioflow.jobs.text import printable, shorten
from aioflow_cli.views.console import literal_console

__all__ = [
    "Record",
    "SourceLine",
    "count",
    "duration",
    "grid",
    "literal",
    "output",
    "percent",
    "size",
    "source_text",
    "state",
    "title",
]

Record = dict[str, Any]

_UNKNOWN = "unknown"
_MAX_NAME = 80
_UNWRAPPED_COLUMNS = ("state", "status", "owner", "device")
_WIDTH_WITHOUT_TERMINAL = 1000  # so that a file or grep gets whole lines
_STATE_STYLES = {"running": "green", "ok": "green", "launched": "green", "sleeping": "dim"}
_ALARMING_STATES = ("unresponsive", "stopped", "dead")


def output(file: TextIO | None = None) -> Console:
    file = file or sys.stdout
    if reconfigure := getattr(file, "reconfigure", None):
        reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    console = literal_console(file)
    console.soft_wrap = False
    if not file.isatty():
        console.width = _WIDTH_WITHOUT_TERMINAL
    return console


class _Grid(Table):
    """Narrows the gaps between its columns before it wraps any."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        unlimited = options.update_width(_WIDTH_WITHOUT_TERMINAL)
        if console.measure(self, options=unlimited).maximum > options.max_width:
            self.padding = 0, 1, 0, 0
        return super().__rich_console__(console, options)


def grid(*headers: str) -> Table:
    """A header that starts with ">" marks numbers, which are aligned right and never wrapped."""
    columns = [
        Column(header[1:], justify="right", no_wrap=True)
        if header.startswith(">")
        else Column(header, overflow="fold", no_wrap=header in _UNWRAPPED_COLUMNS)
        for header in headers
    ]
    return _Grid(*columns, box=None, pad_edge=False, header_style="bold cyan")


def literal(text: str | None, style: str = "") -> Text:
    """A name from another process, shown as one line of plain text whatever it holds."""
    return Text(shorten(printable(text or "", one_line=True), _MAX_NAME), style)


class SourceLine:
    """`file:line` without the working folder. In a narrow column it drops every folder."""

    def __init__(self, location: str | None) -> None:
        location = location or ""
        with contextlib.suppress(FileNotFoundError):
            location = location.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)
        self.text = printable(location, one_line=True)

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(cell_len(os.path.basename(self.text)), cell_len(self.text))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        name = os.path.basename(self.text)
        fits = cell_len(self.text) <= options.max_width
        yield Text(self.text if fits else name)


def source_text(file: str, number: int | None) -> str:
    # A relative path is relative to the job's folder, not ours. Reading a pipe could block.
    readable = os.path.isabs(file) and os.path.isfile(file)
    return linecache.getline(file, number).strip() if number and readable else ""


def state(word: str | None) -> Text:
    style = "bold red" if word in _ALARMING_STATES else _STATE_STYLES.get(word or "", "yellow")
    return Text(word or _UNKNOWN, style)


def title(session: Record, *remarks: str) -> Text:
    rank = "" if session["rank"] is None else f", rank {session['rank']}"
    line = Text.assemble(literal(session["name"], "bold"), f" (pid {session['pid']}{rank})")
    if session["status"] != "ok":
        line.append(" ").append(state(session["status"]))
    problem = [printable(session["problem"], one_line=True)] if session["problem"] else []
    return line.append(": " + "; ".join([*problem, *remarks])) if problem or remarks else line


def count(value: float | None) -> str:
    return _UNKNOWN if value is None else f"{value:,.0f}"


def percent(value: float | None) -> str:
    return _UNKNOWN if value is None else f"{value:.0f}%"


def size(nbytes: float | None) -> str:
    if nbytes is None:
        return _UNKNOWN
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 1 << power:
            return f"{nbytes / (1 << power):.1f} {unit}"
    return f"{nbytes:.0f} B"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 60:
        return f"{seconds * 1000:.0f}ms" if seconds < 1 else f"{seconds:.1f}s"
    minutes, whole = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes}m" if hours else f"{minutes}m {whole}s"
