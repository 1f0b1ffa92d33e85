from typing import Annotated

import typer

from aioflow_cli.commands.options import check_seconds

__all__ = ["trace"]

_EXIT_INTERRUPTED = 130


def trace(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Where to write the trace's JSON.")],
    pid: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The process, if several are running.")
    ] = None,
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to record.")] = 5.0,
) -> None:
    """Record a timeline of a running process, for ui.perfetto.dev.

    Exits 0, 1 (no trace was saved), 2 (bad usage) or 130 (Ctrl-C, which saves what was recorded).
    """
    from aioflow.monitor import protocol
    from aioflow.monitor.client import rpc
    from aioflow.monitor.client.trace import TraceFailed, choose_session, record
    from aioflow_cli.views import plain

    check_seconds("--seconds", seconds, 0.001, protocol.MAX_SECONDS)
    plain.warn(rpc.socket_dir_problem())
    try:
        session = choose_session(pid)
        started = f"Recording {session['name']} (pid {session['pid']}) for {seconds:g} s."
        outcome = record(session["pid"], seconds, file, lambda: plain.note(started))
    except (TraceFailed, rpc.NoSuchSession) as error:
        raise plain.failure(str(error), 1) from None
    except rpc.SeveralSessions as error:
        raise plain.failure(str(error), 2) from None
    except KeyboardInterrupt:
        raise plain.failure("interrupted; no trace was saved", _EXIT_INTERRUPTED) from None
    plain.note(f"Wrote {file}: {outcome['spans']:,} span(s) in {outcome['seconds']:.1f} s.")
    if outcome["truncated"]:
        plain.warn("only the latest spans were kept; record for fewer --seconds to have them all")
    raise typer.Exit(_EXIT_INTERRUPTED if outcome["interrupted"] else 0)
