"""What `aioflow inspect ranks` prints: each job's ranks, grouped by the line that they are on."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from rich.console import RenderableType
from rich.text import Text

from aioflow_cli.views.monitor.cells import Record, SourceLine, grid, literal, source_text, title

__all__ = ["parts"]


def parts(report: Record) -> Iterator[RenderableType]:
    for index, job in enumerate(report["jobs"]):
        if index:
            yield ""
        size = job["world_size"]
        yield literal(job["name"], "bold").append(f": {size} rank{'s' * (size > 1)}", "not bold")
        table = grid("ranks", "at", "collective", "waits for", ">issued", "code")
        for group in job["groups"]:
            file, _, number = (group["line"] or ":0").rpartition(":")
            table.add_row(
                _ranges(group["ranks"]),
                SourceLine(group["line"] or "-"),
                literal(group["collective"] or "-"),
                literal(group["waiting_for"] or "-"),
                f"{group['issued']:,}",
                literal(source_text(file, int(number) if number.isdecimal() else 0), "dim"),
            )
        yield table
        if job["absent"]:
            absent = _ranges(job["absent"])
            yield Text(
                f"No answer from {absent}: ended, unresponsive or on another host.", "yellow"
            )
    yield from (title(session) for session in report["sessions"] if session["problem"])


def _ranges(ranks: Iterable[int]) -> str:
    """Such as `0-2, 5`."""
    runs = [
        [rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda p: p[1] - p[0])
    ]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
