"""The list of commands."""

from typing import Annotated

import typer

from aioflow_cli.commands import doctor, init, inspect, run, session, top, trace

__all__ = ["app"]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=run.RunCommand)(run.run)
app.command()(init.init)
app.command()(top.top)
app.command()(trace.trace)
app.command()(doctor.doctor)
app.add_typer(inspect.app, name="inspect")
app.add_typer(session.app, name="session")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"aioflow {version('aioflow')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run array and GPU work from asyncio code."""
