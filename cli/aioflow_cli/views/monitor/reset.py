"""What `aioflow session reset` prints."""

import sys

from aioflow_cli.views.monitor import tables
from aioflow_cli.views.monitor.cells import Record, count, grid, output, size, title
from aioflow_cli.views.plain import NO_SESSION

__all__ = ["show"]


def show(report: Record, *, cancelled: bool) -> None:
    if not report["sessions"]:
        output().print(NO_SESSION)
    for session in report["sessions"]:
        if session["reset"]:
            _show_reset(session)
        else:
            _show_refusal(session, cancelled)


def _show_reset(session: Record) -> None:
    table = grid("", ">threads", ">host memory", ">live tensors", ">cached")
    for moment in ("before", "after"):
        figures = session[moment]
        sizes = [size(figures[name]) for name in ("resident", "live", "cached")]
        table.add_row(moment, count(figures["threads"]), *sizes)
    output().print(title(session, "reset"), table)


def _show_refusal(session: Record, cancelled: bool) -> None:
    console = output(sys.stderr)
    if not session["held_by"]:
        console.print(title(session, "not reset"))
        return
    effect = "what could be cancelled has been" if cancelled else "nothing was changed"
    console.print(title(session, f"not reset, and {effect}. It is held by:"))
    console.print(tables.instructions(session["held_by"], session["before"]["pending"]))
