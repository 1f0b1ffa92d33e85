from typing import Annotated

import typer

from aioflow_cli.commands.options import Pid, check_seconds

__all__ = ["top"]


def top(
    pid: Pid = None,
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="Time between updates.")] = 1.0,
) -> None:
    """Watch running sessions; q or Ctrl-C quits.

    It shows the topics of `aioflow inspect`, with the last 20 values of CPU use, memory, queue
    depth and busy shares. Lists are cut to fit the screen; --pid gives one session all of it.
    Without a terminal it prints once.
    """
    check_seconds("--interval", interval, 0.25, 3600)
    from aioflow.monitor.client.rpc import NoSuchSession, socket_dir_problem
    from aioflow.monitor.client.sampler import Sampler
    from aioflow_cli.views import plain
    from aioflow_cli.views.monitor import screen, top

    sampler = Sampler(top.TOPICS, pid, limit=top.LIMIT)
    plain.warn(socket_dir_problem())
    try:
        screen.watch(sampler.report, interval)
    except NoSuchSession as error:
        raise plain.failure(str(error), 1) from None
