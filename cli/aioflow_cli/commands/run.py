from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

__all__ = ["RunCommand", "run"]


def run(
    file: Annotated[
        # The runner reports an unreadable file, in JSON if that is wanted.
        Path, typer.Argument(metavar="FILE", readable=False, help="The job's YAML config.")
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Change a config value, as in args.lr=0.1. Repeatable.",
        ),
    ] = None,
    ranks: Annotated[int | None, typer.Option(metavar="N", help="Processes to run.")] = None,
    hosts: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="Machines to run them on, as in node1:4,node2:4."),
    ] = None,
    hostfile: Annotated[
        str | None, typer.Option(metavar="FILE", help="A file that lists those machines.")
    ] = None,
    log_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="Also write each rank's output to a file.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="End stdout with one JSON object, not the summary.")
    ] = False,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="Write a trace for Perfetto or Chrome."),
    ] = None,
) -> None:
    """Run the job that a config describes.

    Exits 0, 1 (the job failed), 2 (bad config or usage), 124 (timeout) or 128 + signal.
    """
    from aioflow.jobs.launch import launch
    from aioflow.jobs.request import Request
    from aioflow_cli.views.run import RunView

    options = {"ranks": ranks, "hosts": hosts, "hostfile": hostfile, "log_dir": log_dir}
    request = Request(path=file, overrides=overrides or (), options=options, trace=trace)
    raise typer.Exit(launch(request, RunView(as_json=as_json)))


class RunCommand(TyperCommand):
    """With --json, prints the JSON object even if the other options cannot be parsed."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        wants_json = "--json" in args
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            # typer's usage errors have no public class that all supported versions share.
            if wants_json and hasattr(error, "format_message"):
                from aioflow.jobs.failure import Failure
                from aioflow.jobs.outcome import EXIT_INVALID, Outcome

                failure = Failure("UsageError", error.format_message())
                print(
                    Outcome(status="invalid", exit_code=EXIT_INVALID, error=failure).to_json_line()
                )
            raise
