from typing import Annotated

import typer

from aioflow_cli.commands.options import AsJson, check_seconds

__all__ = ["doctor"]


def doctor(
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long CUDA and MPI may take to load.")
    ] = 30.0,
    as_json: AsJson = False,
) -> None:
    """Report versions, devices, MPI and whether the core is compiled.

    Exits 1 if something is broken. Having no GPU or no MPI is not that.
    """
    check_seconds("--timeout", timeout, 1, 3600)
    from aioflow.monitor.doctor.report import examine
    from aioflow_cli.views import checkup, plain

    report = examine(timeout)
    if as_json:
        plain.print_json(report)
    else:
        checkup.show(report)
    raise typer.Exit(0 if report["ok"] else 1)
