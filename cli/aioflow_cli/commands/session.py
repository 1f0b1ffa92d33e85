from typing import Annotated

import typer

from aioflow_cli.commands.options import AsJson, Pid, check_seconds

__all__ = ["app"]

app = typer.Typer(no_args_is_help=True, help="Act on a running session.")


@app.command()
def reset(
    pid: Pid = None,
    every: Annotated[bool, typer.Option("--all", help="Every session of this user.")] = False,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Cancel pending work instead of waiting for it.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long to wait for pending work.")
    ] = 10.0,
    as_json: AsJson = False,
) -> None:
    """Free a live session's threads and cached memory. Its job carries on.

    A stream that the job goes on using keeps its thread. With --cancel, a job that awaits pending
    work gets InstructionCancelled, even if the reset then times out.

    Exits 0, 1 (a session was not reset, or there is none with that pid) or 2 (bad usage, or
    several sessions and neither --pid nor --all).

    \b
    JSON fields of each session:
      reset          whether it was; if not, problem says why
      before, after  pending, threads, resident, live, cached
      held_by        up to 20 pending instructions, as `inspect` lists them
    """
    from aioflow.monitor import protocol
    from aioflow.monitor.client import rpc
    from aioflow.monitor.client.reset import reset_sessions
    from aioflow_cli.views import plain
    from aioflow_cli.views.monitor.reset import show

    check_seconds("--timeout", timeout, 0, protocol.MAX_SECONDS)
    if every and pid is not None:
        raise plain.failure("give --pid or --all, not both", 2, as_json=as_json)
    plain.warn(rpc.socket_dir_problem())
    try:
        report = reset_sessions(pid, every=every, cancel=cancel, timeout=timeout)
    except rpc.NoSuchSession as error:
        raise plain.failure(str(error), 1, as_json=as_json) from None
    except rpc.SeveralSessions as error:
        raise plain.failure(str(error), 2, as_json=as_json) from None
    if as_json:
        plain.print_json(report)
    else:
        show(report, cancelled=cancel)
    raise typer.Exit(0 if all(each["reset"] for each in report["sessions"]) else 1)
