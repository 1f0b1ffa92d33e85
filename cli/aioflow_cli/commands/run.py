import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

__all__ = ["RunCommand", "run"]

_ARGV = "aioflow.argv"  # the key of the script's arguments in the context
_SEVERAL_HOSTS = "one command starts every host, with --hosts node1:8,node2:8"
# What to do in place of torchrun's options, by how they begin.
_INSTEAD_OF_TORCHRUNS = {
    "--nproc": "use --ranks",
    "--standalone": "leave it out, as a free port is chosen",
    "--nnodes": _SEVERAL_HOSTS,
    "--node-rank": _SEVERAL_HOSTS,
    "--rdzv-": _SEVERAL_HOSTS,
    "--master-addr": "the address is the first host's, or MASTER_ADDR",
    "--tee": "use --log-dir",
    "--redirects": "use --log-dir",
    "--shutdown-timeout": "use --grace",
    "--signals-to-handle": "leave it out, as SIGUSR1, SIGUSR2 and SIGHUP always reach the ranks",
}


def run(
    ctx: typer.Context,
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="A Python script, a YAML config, or a module for -m.",
        ),
    ],
    is_module: Annotated[
        bool, typer.Option("-m", "--module", help="FILE is a module, as for `python -m`.")
    ] = False,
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
    max_restarts: Annotated[
        int | None,
        typer.Option(metavar="N", help="Start all ranks again after N failures at most."),
    ] = None,
    grace: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="How long a stopped job may take to save."),
    ] = None,
    master_port: Annotated[
        int | None, typer.Option(metavar="N", help="MASTER_PORT, in place of a free one.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="End stdout with one JSON object, not the summary.")
    ] = False,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="Write a trace for Perfetto or Chrome."),
    ] = None,
) -> None:
    """Run a script as torchrun would, or the job that a config describes.

    All that follows a script or a module is its own. After a config come more options, and then
    `--` and the arguments of the config's script.

    Exits 0, 1 (the job failed), 2 (bad config or usage), 124 (timeout) or 128 + signal.
    """
    from aioflow.jobs.launch import launch
    from aioflow.jobs.request import Request, is_script
    from aioflow_cli.views.run import RunView

    has_config = not (is_module or is_script(file))
    request = Request(
        path=Path(file) if has_config else None,
        entry=None if has_config else f"-m {file}" if is_module else file,
        argv=ctx.meta.get(_ARGV),
        overrides=overrides or (),
        options={
            "ranks": ranks,
            "hosts": hosts,
            "hostfile": hostfile,
            "log_dir": log_dir,
            "max_restarts": max_restarts,
            "grace": grace,
            "master_port": master_port,
        },
        trace=trace,
    )
    raise typer.Exit(launch(request, RunView(as_json=as_json)))


class RunCommand(TyperCommand):
    """Keeps the script's arguments from the parser, and prints --json's object if that fails."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        args, ctx.meta[_ARGV] = self._split(args)
        wants_json = "--json" in args
        try:
            _refuse_torchruns_options(ctx, args)
            ctx.allow_extra_args = True  # refused below, with advice
            extra = super().parse_args(ctx, args)
            _refuse_other_commands(ctx, extra)
            return extra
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

    def _split(self, args: list[str]) -> tuple[list[str], list[str] | None]:
        """Our arguments, and the script's if there is a place for them."""
        from aioflow.jobs.request import is_script

        options = [each for each in self.params if not getattr(each, "is_flag", True)]
        take_values = {name for option in options for name in option.opts}
        is_module = has_config = only_positional = False
        remaining = iter(enumerate(args, 1))
        for end, argument in remaining:
            if argument == "--" and has_config:
                return args[: end - 1], args[end:]
            if only_positional or argument == "-" or not argument.startswith("-"):
                if not has_config and (is_module or is_script(argument) or _is_python(argument)):
                    return args[:end], args[end:]
                has_config = True
            elif argument in take_values:
                next(remaining, None)
            else:
                is_module |= argument in ("-m", "--module")
                only_positional = argument == "--"
        return args, None


def _is_python(name: str) -> bool:
    is_config = os.path.isfile(name) and not os.access(name, os.X_OK)
    return bool(re.fullmatch(r"python[\d.]*", os.path.basename(name))) and not is_config


def _refuse_other_commands(ctx: Any, extra: list[str]) -> None:
    file = ctx.params["file"]
    if _is_python(file) and not ctx.params["is_module"]:
        ctx.fail(f"leave out {file!r}, as in `aioflow run train.py` or `aioflow run -m module`")
    if extra:
        ctx.fail(
            f"unexpected argument {extra[0]!r}: {file} is read as a config, whose script's "
            "arguments go after `--`; if it is a script, end its name in .py or start it with "
            "#!/usr/bin/env python"
        )


def _refuse_torchruns_options(ctx: Any, args: list[str]) -> None:
    for name in (argument.partition("=")[0] for argument in args):
        for start, advice in _INSTEAD_OF_TORCHRUNS.items():
            if name.replace("_", "-").startswith(start):
                ctx.fail(f"{name} is an option of torchrun's; {advice}")
