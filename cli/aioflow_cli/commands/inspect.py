from typing import Annotated

import typer

from aioflow_cli.commands.options import AsJson, Pid

__all__ = ["app"]

app = typer.Typer(no_args_is_help=True, help="Look inside running processes that use aioflow.")

Limit = Annotated[int, typer.Option(metavar="N", min=1, max=10_000, help="List at most this many.")]


@app.command()
def sessions(pid: Pid = None, as_json: AsJson = False) -> None:
    """Every live session of this user, with its age, load, batchers and loaders."""
    _inspect("sessions", pid, as_json)


@app.command()
def threads(
    pid: Pid = None,
    stacks: Annotated[bool, typer.Option("--stacks", help="Add Python stacks.")] = False,
    as_json: AsJson = False,
) -> None:
    """Every thread: its owner, state, CPU use and instruction."""
    _inspect("threads", pid, as_json, stacks=stacks or as_json)


@app.command()
def streams(pid: Pid = None, as_json: AsJson = False) -> None:
    """Each stream's queue, throughput and busy share, and what feeds the streams."""
    _inspect("streams", pid, as_json)


@app.command()
def instructions(pid: Pid = None, limit: Limit = 200, as_json: AsJson = False) -> None:
    """What runs, and what waits for what."""
    _inspect("instructions", pid, as_json, limit=limit)


@app.command()
def memory(pid: Pid = None, limit: Limit = 10, as_json: AsJson = False) -> None:
    """Host, tensor and GPU memory, and the lines that hold most."""
    _inspect("memory", pid, as_json, limit=limit)


def _inspect(
    topic: str, pid: int | None, as_json: bool, *, stacks: bool = False, limit: int = 0
) -> None:
    from aioflow.monitor.client.rpc import NoSuchSession, socket_dir_problem
    from aioflow.monitor.client.sampler import Sampler
    from aioflow_cli.views import plain

    sampler = Sampler([topic], pid, stacks=stacks, limit=limit)
    if not as_json:  # rich loads between the two samples, when there is time to spare
        from aioflow_cli.views import inspection
    plain.warn(socket_dir_problem())
    try:
        report = sampler.report()
    except NoSuchSession as error:
        raise plain.failure(str(error), 1, as_json=as_json) from None
    if as_json:
        plain.print_json(report)
    else:
        inspection.show(topic, report)
