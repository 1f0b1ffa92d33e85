from typing import Annotated

import typer

from aioflow_cli.commands.options import Pid, check_seconds

__all__ = ["top"]


def top(
    pid: Pid = None,
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="Time between updates.")] = 1.0,
) -> None:
    """Watch running sessions; q quits. Without a terminal it prints once."""
    check_seconds("--interval", interval, 0.25, 3600)
    from aioflow.monitor.client.rpc import NoSuchSession, folder_problem
    from aioflow.monitor.client.sampler import Survey
    from aioflow_cli.views import plain, screen, top

    survey = Survey(top.TOPICS, pid, limit=top.LIMIT)
    plain.warn(folder_problem())
    try:
        screen.watch(survey.report, interval)
    except NoSuchSession as error:
        raise plain.failure(str(error), 1) from None
